"""Which requests may be recorded."""

import hashlib

import numpy as np

KEY = "record"
"""In a request's `custom_params`."""
SESSIONS_KEY = "lilicorr_sessions"
"""There too, from the tokenizer manager: the keys of the sessions that the request belongs to."""
_OPT_OUT_KEYS = (KEY, "store")
_SPELLINGS_OF_FALSE = {"false", "f", "no", "n", "off", "0", "0.0"}
"""Those that SGLang's routes read as false."""
_TABLE_BITS = 1 << 27


def declines(value: object) -> bool:
    """Whether a JSON value is false, in any spelling."""
    return isinstance(value, str | int | float) and str(value).lower() in _SPELLINGS_OF_FALSE


def opts_out(body: object) -> bool:
    """Whether `record` or `store` is false at any depth of a request's JSON."""
    unread = [body]
    while unread:
        value = unread.pop()
        if isinstance(value, dict):
            if any(declines(value.get(key)) for key in _OPT_OUT_KEYS):
                return True
            unread += value.values()
        elif isinstance(value, list) and value and not isinstance(value[0], int | float):
            unread += value  # Lists of numbers are token ids or embeddings, and can be long.
    return False


def session_key(name: object) -> str:
    """A hash, since a session's id is the user's text too."""
    return hashlib.blake2b(str(name).encode(errors="replace"), digest_size=8).hexdigest()


class PrivateSessions:
    """The keys of the sessions that have opted out, as one bit each in a table of 16 MiB.

    It never grows and never forgets. A session that shares its bit with a private one goes
    unrecorded too, as fewer than 1% do after a million opt-outs.
    """

    def __init__(self) -> None:
        self._table = np.zeros(_TABLE_BITS // 8, np.uint8)

    def add(self, session: str) -> None:
        byte, bit = _place_of(session)
        self._table[byte] |= 1 << bit

    def __contains__(self, session: str) -> bool:
        byte, bit = _place_of(session)
        return bool(self._table[byte] >> bit & 1)


def _place_of(session: str) -> tuple[int, int]:
    return divmod(int(session, 16) % _TABLE_BITS, 8)
