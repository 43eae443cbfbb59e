"""Recognises the short text that a clone without git-lfs has in place of each large file."""

from contextlib import suppress
from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError

_POINTER = b"version https://git-lfs"


def refuse_pointer(file: Path) -> None:
    """Raise if `file` is a git-lfs pointer. Call it when a read fails, for a better message."""
    with suppress(OSError), file.open("rb") as opened:
        if opened.read(len(_POINTER)) == _POINTER:
            raise LiLiCorrError(
                f"{file} is a git-lfs pointer, not the file itself. Install git-lfs, and run "
                f"`git lfs pull` in {file.parent}."
            ) from None
