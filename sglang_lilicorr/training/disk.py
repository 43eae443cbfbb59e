"""A full disk ends a command with a message, and with its saved work intact."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError

_MESSAGES = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)


@contextmanager
def explaining_a_full_disk(folder: Path) -> Iterator[None]:
    """Turn any library's error for a full disk into a message that says what to do."""
    try:
        yield
    except Exception as error:
        if not _is_full_disk(error):
            raise
        raise LiLiCorrError(
            f"The disk that holds {folder} is full. Free some space and run the same command "
            "again: it goes on from its last save."
        ) from None


def _is_full_disk(error: BaseException | None) -> bool:
    """Search the chain of errors for the system's message.

    An errno is not enough: safetensors only quotes the message, and torch wraps the error.
    """
    while error is not None:
        if any(message in str(error) for message in _MESSAGES):
            return True
        error = error.__context__
    return False
