"""An output folder that one of our commands owns: its marker, and its lock."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.disk import explaining_a_full_disk


class MarkedFolder:
    """Its `work` folder holds prompts, answers and hidden states, and is its owner's alone."""

    def __init__(self, path: Path, command: str, marker: str, version: int) -> None:
        self.path, self.work = path, path / "run"
        self.staging = self.work / "export"
        """Where output is written, before it is moved to its place whole."""
        self._command, self._marker, self._version = command, path / marker, version

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, which must be new, empty or an earlier run's."""
        with explaining_a_full_disk(self.path):
            self._prepare()
            lock = FileLock(self.work / "lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise LiLiCorrError(
                    f"Another `lilicorr {self._command}` is running in {self.path}. Wait for it "
                    "or stop it."
                ) from None
            try:
                self._remove_scratch()
                yield
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)
                lock.release()

    def _prepare(self) -> None:
        if self._marker.exists():
            self._read_marker()
        elif self.path.is_file() or any(p.stem != self._marker.name for p in self.path.glob("*")):
            raise LiLiCorrError(
                f"{self.path} exists and was not made by `lilicorr {self._command}`, so it is left "
                "alone. Give --output a new or empty folder."
            )
        else:
            self._write_marker({})
        self.work.mkdir(0o700, exist_ok=True)
        self.work.chmod(0o700)  # One that was copied, or made by an earlier version, may be open.

    def _remove_scratch(self) -> None:
        """Remove what a killed command left half written. safetensors names its own files .tmp*."""
        shutil.rmtree(self.staging, ignore_errors=True)
        for path in [*self.work.rglob("*.partial"), *self.work.rglob(".tmp*")]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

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
