"""Replaces a single file so that a kill at any moment leaves the old version or the new one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` once the `with` block has written it.

    If `is_private`, only the file's owner can read it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.partial")
    scratch.unlink(missing_ok=True)
    scratch.touch(0o600 if is_private else 0o666)
    mode = scratch.stat().st_mode
    try:
        yield scratch
        scratch.chmod(mode)  # safetensors makes files that only their owner can read.
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
