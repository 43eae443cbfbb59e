"""An output folder that one of our commands owns: its marker, and its lock."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError


class MarkedFolder:
    def __init__(self, path: Path, command: str, marker: str, version: int) -> None:
        self.path, self.work = path, path / "run"
        self._command, self._marker, self._version = command, path / marker, version

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, which must be new, empty or an earlier run's."""
        if self._marker.exists():
            self._read_marker()
        elif self.path.is_file() or any(p.stem != self._marker.name for p in self.path.glob("*")):
            raise LiLiCorrError(
                f"{self.path} exists and was not made by `lilicorr {self._command}`, so it is left "
                "alone. Give --output a new or empty folder."
            )
        else:
            self._write_marker({})
        self.work.mkdir(exist_ok=True)
        lock = FileLock(self.work / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise LiLiCorrError(
                f"Another `lilicorr {self._command}` is running in {self.path}. Wait for it or "
                "stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _read_marker(self) -> dict[str, Any]:
        try:
            marker = dict(json.loads(self._marker.read_bytes()))
        except (ValueError, TypeError):
            marker = {}
        if marker.get("format") != self._version:
            raise LiLiCorrError(
                f"{self._marker} gives format {marker.get('format')}, and this version resumes "
                f"format {self._version}. Use the version that began it, or another --output."
            )
        return marker

    def _write_marker(self, facts: dict[str, Any]) -> None:
        try:
            with replacing(self._marker) as scratch:
                scratch.write_text(json.dumps({"format": self._version} | facts, indent=2) + "\n")
        except OSError as error:
            raise LiLiCorrError(
                f"{self.path} cannot be written ({error.strerror}). Give another --output."
            ) from None
