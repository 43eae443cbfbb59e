"""Reads from a request whether it opts out of the recording, and which sessions it is part of."""

import hashlib
import re
from collections.abc import Mapping

KEY = "record"
"""The key in a request's `custom_params` that says whether it may be recorded."""
SESSIONS_KEY = "lilicorr_sessions"
"""The key in `custom_params` under which the tokenizer manager lists the request's sessions."""
_OPT_OUT_KEYS = (KEY, "store")
_SPELLINGS_OF_FALSE = {"false", "f", "no", "n", "off", "0", "0.0"}
"""SGLang's routes read each of these as false, so a client may send any of them."""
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
    """The key by which the recording knows a session. It is a hash, since the id is user data."""
    return hashlib.blake2b(str(name).encode(errors="replace"), digest_size=8).hexdigest()


def sessions_in(custom_params: Mapping[str, object]) -> list[str]:
    """The keys of the request's sessions.

    A key becomes a file name, and a client can put anything here, so malformed ones are dropped.
    """
    keys = custom_params.get(SESSIONS_KEY)
    if not isinstance(keys, list):
        return []
    return [key for key in map(str, keys) if _SESSION_KEY.fullmatch(key)]
