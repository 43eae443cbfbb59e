"""A recording's files, kept under a cap."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.recording.format import REQUESTS, Name

_SLACK = 1 / 64
"""So much of the cap is freed ahead, so that the folder is seldom listed."""


class Store:
    def __init__(self, folder: Path, cap: int, writers: int) -> None:
        """With data parallelism, several `writers` share the folder and its cap."""
        self._folder, self._cap, self._writers = folder / REQUESTS, cap, writers
        self._room = 0.0

    def add(self, tensors: dict[str, np.ndarray], key: int, start: int) -> Path:
        data = save(tensors)
        if len(data) > self._cap * (1 - _SLACK):
            raise OSError(f"one request takes {len(data):,} bytes, which is more than the cap")
        if len(data) > self._room:
            self._make_room(len(data))
        self._room -= len(data)
        path = self._folder / str(Name(time.time_ns(), key, start, len(tensors["tokens"])))
        if not self._folder.is_dir():  # `replacing` would make it again, for all to read.
            raise OSError(f"{self._folder} is gone")
        with replacing(path, is_private=True) as scratch:
            scratch.write_bytes(data)
        return path

    def _make_room(self, size: int) -> None:
        """Oldest first. What a killed server left half written goes in its turn."""
        sizes = {}
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if Name.parse(entry.name.removesuffix(".partial")):
                    sizes[entry.name] = entry.stat().st_size
        excess = sum(sizes.values()) + size - self._cap * (1 - _SLACK)
        for name in sorted(sizes):
            if excess <= 0:
                break
            (self._folder / name).unlink(missing_ok=True)
            excess -= sizes[name]
        self._room = size + self._cap * _SLACK / self._writers
