"""Which requests may be recorded."""

import hashlib
import re
from collections.abc import Mapping

KEY = "record"
"""In a request's `custom_params`."""
SESSIONS_KEY = "lilicorr_sessions"
"""There too, from the tokenizer manager: the keys of the sessions that the request belongs to."""
_OPT_OUT_KEYS = (KEY, "store")
_SPELLINGS_OF_FALSE = {"false", "f", "no", "n", "off", "0", "0.0"}
"""Those that SGLang's routes read as false."""
_SESSION_KEY = re.compile("[0-9a-f]{16}")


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


def sessions_in(custom_params: Mapping[str, object]) -> list[str]:
    """The keys under `SESSIONS_KEY`. They become file names, and a client can send any."""
    keys = custom_params.get(SESSIONS_KEY)
    if not isinstance(keys, list):
        return []
    return [key for key in map(str, keys) if _SESSION_KEY.fullmatch(key)]
