"""The output folder: whose it is, and whether a command continues the run that is in it."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.settings import Settings, option

FORMAT = 1
"""Of everything under run/. Raise it when an older run could not be resumed correctly."""
_MARKER = "lilicorr-run.json"
_MAY_CHANGE = ("output", "minutes", "tokens", "epochs", "learning_rate", "trust_remote_code")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "run"
        self.spool = self.work / "prompts.jsonl"
        self.shards = self.work / "shards"
        self.state = self.work / "state.pt"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, which must be new, empty or an earlier run's."""
        if (self.path / _MARKER).exists():
            self._read_marker()
        elif self.path.is_file() or any(p.stem != _MARKER for p in self.path.glob("*")):
            raise LiLiCorrError(
                f"{self.path} exists and was not made by `lilicorr train`, so it is left alone. "
                "Give --output a new or empty folder."
            )
        else:
            self._write_marker({})
        self.work.mkdir(exist_ok=True)
        lock = FileLock(self.work / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise LiLiCorrError(
                f"Another `lilicorr train` is running in {self.path}. Wait for it or stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def continues(self, settings: Settings) -> bool:
        """Whether there is work to resume. Refuses settings under which it would be wrong."""
        if not any(self.shards.glob("*.safetensors")):
            if (self.path / "model.safetensors").exists():
                raise LiLiCorrError(
                    f"{self.path} holds a finished drafter whose run/ folder is gone, so it cannot "
                    "be resumed. To train it further, give it to --init with a new --output."
                )
            shutil.rmtree(self.work / "pools", ignore_errors=True)
            self._write_marker({"settings": _binding(settings)})
            return False
        saved = self._read_marker()["settings"]
        for name, value in _binding(settings).items():
            if saved.get(name) != value:
                raise LiLiCorrError(
                    f"The run in {self.path} began with {option(name)} {saved.get(name)}, not "
                    f"{value}. Repeat that to resume it, or give another --output."
                )
        return True

    def bind_models(self, config: DrafterConfig, target_fingerprint: str) -> None:
        marker, public = self._read_marker(), public_config(config)
        if marker.setdefault("target", target_fingerprint) != target_fingerprint:
            raise LiLiCorrError(
                f"The target's weights have changed since the run in {self.path} began, so its "
                "answers are another model's. Put them back, or give another --output."
            )
        if marker.setdefault("drafter", public) != public:
            raise LiLiCorrError(
                f"The target or the --init drafter has changed shape since the run in {self.path} "
                "began. Put it back, or give another --output."
            )
        self._write_marker(marker)

    def _read_marker(self) -> dict[str, Any]:
        try:
            marker = dict(json.loads((self.path / _MARKER).read_bytes()))
        except (ValueError, TypeError):
            marker = {}
        if marker.get("format") != FORMAT:
            raise LiLiCorrError(
                f"{self.path / _MARKER} gives format {marker.get('format')}, and this version "
                f"resumes format {FORMAT}. Use the version that began it, or another --output."
            )
        return marker

    def _write_marker(self, facts: dict[str, Any]) -> None:
        try:
            with replacing(self.path / _MARKER) as scratch:
                scratch.write_text(json.dumps({"format": FORMAT} | facts, indent=2) + "\n")
        except OSError as error:
            raise LiLiCorrError(
                f"{self.path} cannot be written ({error.strerror}). Give another --output."
            ) from None


def _binding(settings: Settings) -> dict[str, Any]:
    facts = {name: value for name, value in asdict(settings).items() if name not in _MAY_CHANGE}
    return facts | {"prompts": [_fingerprint(source) for source in settings.prompts]}


def _fingerprint(source: str) -> str:
    path = Path(source).expanduser()
    try:
        with path.open("rb") as file:
            return f"{path.name} (SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:12]})"
    except OSError:  # A data set, or a file whose reader will say what is wrong.
        return source
