"""Makes a command's output appear whole or not at all, even if the command is killed."""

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
    """Return the scratch folder for `output`, which must be on the same file system.

    A folder that exists may be a mount point, so its scratch goes inside it. Any other output has
    its scratch beside it.
    """
    return output / _SUFFIX if output.is_dir() else output.with_name(f".{output.name}{_SUFFIX}")


@contextmanager
def scratch_for(output: Path) -> Iterator[Path]:
    """Yield an empty, locked folder on `output`'s file system, from which to `publish`.

    Its name is always the same, so the next command removes what a killed one has left there.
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
        raise LiLiCorrError(
            f"Another command is writing {output}. Wait until it has finished."
        ) from None
    except (OSError, SafetensorError) as error:
        raise LiLiCorrError(
            f"{output} was not written ({error}). Free some disk space, or name another path."
        ) from None


def publish(written: Path, output: Path) -> None:
    """Move a file or a folder of files into place, once it is on the disk."""
    for file in written.iterdir() if written.is_dir() else [written]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    written.replace(output)
