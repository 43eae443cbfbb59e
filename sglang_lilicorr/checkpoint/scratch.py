"""Outputs that appear whole or not at all, even if the command that writes them is killed."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from sglang_lilicorr.errors import LiLiCorrError

_SUFFIX = ".lilicorr-partial"


def scratch_of(output: Path) -> Path:
    """Inside a folder that exists, which may be a mount point; otherwise beside the output."""
    return output / _SUFFIX if output.is_dir() else output.with_name(f".{output.name}{_SUFFIX}")


@contextmanager
def scratch_for(output: Path) -> Iterator[Path]:
    """Yield an empty folder on `output`'s file system, from which to `publish`.

    Its name is always the same, so what a killed command left there goes with the next one.
    """
    try:
        with ExitStack() as cleanup:
            scratch = scratch_of(output)
            scratch.mkdir(parents=True, exist_ok=True)
            handle = os.open(scratch, os.O_RDONLY)
            cleanup.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            files = scratch / "files"
            shutil.rmtree(files, ignore_errors=True)
            files.mkdir()
            yield files
    except BlockingIOError:
        raise LiLiCorrError(f"Another command is writing {output}. Wait for it.") from None
    except (OSError, SafetensorError) as error:
        raise LiLiCorrError(
            f"{output} was not written ({error}). Make room, or name another path."
        ) from None


def publish(written: Path, output: Path) -> None:
    """Move a file or a folder of files into place, once it is on the disk."""
    for file in written.iterdir() if written.is_dir() else [written]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    written.replace(output)
