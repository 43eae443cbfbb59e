"""A recording's files, kept under a cap and within the disk."""

import errno
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.recording.format import REQUESTS, Name
from sglang_lilicorr.recording.sessions import METADATA_KEY, PrivateSessions

_SLACK = 1 / 64
"""So much of the limit is freed ahead, so that the folder is seldom listed."""
_DISK_SHARE = 0.9
"""The most that a recording takes of the space that other files leave on its disk."""


class Store:
    """Writes a file for each request, and deletes the oldest to make room."""

    def __init__(self, folder: Path, cap: int, writers: int) -> None:
        """With data parallelism, several `writers` share the folder and its cap."""
        self._folder = folder / REQUESTS
        self._cap = cap
        self._writers = writers
        self._room = 0.0
        self._private = PrivateSessions(folder)
        self.limit = cap
        """The cap, or less on a disk that cannot hold it."""
        self._measure()

    def add(
        self, tensors: dict[str, np.ndarray], key: int, start: int, sessions: Sequence[str] = ()
    ) -> Path | None:
        """The request's file, or None if one of its sessions has opted out since it began."""
        if self._private.has_any(sessions):
            self._private.erase(sessions)
            return None
        data = save(tensors, {METADATA_KEY: " ".join(sessions)} if sessions else None)
        if len(data) > self._room:
            self._make_room(len(data))
        path = self._folder / str(Name(time.time_ns(), key, start, len(tensors["tokens"])))
        try:
            self._write(path, data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Another program has taken the room, or a quota, which the disk's figures do not show.
            self._make_room(len(data), is_over_quota=error.errno == errno.EDQUOT)
            self._write(path, data)
        self._room -= len(data)
        if self._private.has_any(sessions):  # Another process has erased it during the write.
            self._private.erase(sessions)
            return None
        return path

    def _write(self, path: Path, data: bytes) -> None:
        if not self._folder.is_dir():  # `replacing` would make it again, for all to read.
            raise OSError(f"{self._folder} is gone")
        with replacing(path, is_private=True) as scratch:
            scratch.write_bytes(data)

    def _make_room(self, size: int, is_over_quota: bool = False) -> None:
        """Oldest first. What a killed server left half written goes in its turn."""
        sizes = self._measure(is_over_quota)
        most = self.limit * (1 - _SLACK)
        if size > most:
            raise OSError(f"one request takes {size:,} bytes, and cap and disk allow {most:,.0f}")
        excess = sum(sizes.values()) + size - most
        for name in sorted(sizes):
            if excess <= 0:
                break
            (self._folder / name).unlink(missing_ok=True)
            excess -= sizes[name]
        self._room = size + self.limit * _SLACK / self._writers

    def _measure(self, is_over_quota: bool = False) -> dict[str, int]:
        """Set the limit by the disk's free space, and return the size of each request's file."""
        sizes = {}
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if Name.parse(entry.name.removesuffix(".partial")):
                    sizes[entry.name] = entry.stat().st_size
        free = 0 if is_over_quota else shutil.disk_usage(self._folder).free
        self.limit = min(self._cap, int(_DISK_SHARE * (sum(sizes.values()) + free)))
        return sizes
