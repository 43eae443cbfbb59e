"""Writing files so that a kill at any moment leaves the old version or the new one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` once the block has written it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.partial")
    scratch.unlink(missing_ok=True)
    scratch.touch()
    mode = scratch.stat().st_mode
    yield scratch
    scratch.chmod(mode)  # safetensors makes files that only their owner can read.
    with scratch.open("rb") as written:
        os.fsync(written.fileno())
    scratch.replace(path)
