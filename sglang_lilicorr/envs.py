"""Our environment variables. SGLang has no seam for new flags."""

import math
import os
from dataclasses import dataclass, fields
from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.speculative.config import RecordingConfig

PREFIX = "SGLANG_LILICORR_"
_DEFAULT_GB = 20


@dataclass(frozen=True)
class Envs:
    """None leaves the choice to us."""

    head: bool | None = None
    lookup: bool | None = None
    calibrate: bool | None = None
    shortlist: bool | None = None

    @classmethod
    def read(cls) -> "Envs":
        return cls(**{field.name: _read(PREFIX + field.name.upper()) for field in fields(cls)})


def read_recording(writers: int) -> RecordingConfig | None:
    if not (folder := os.getenv(f"{PREFIX}RECORD", "").strip()):
        return None
    if folder.lower() in ("0", "1", "true", "false"):
        raise LiLiCorrError(f"{PREFIX}RECORD is {folder!r}. Name a folder, or leave it out.")
    text = os.getenv(f"{PREFIX}RECORD_GB", "").strip()
    try:
        cap = float(text or _DEFAULT_GB) * 1e9
    except ValueError:
        cap = 0
    if not 0 < cap < math.inf:
        raise LiLiCorrError(f"{PREFIX}RECORD_GB is {text!r}. Give a number above 0, such as 20.")
    return RecordingConfig(Path(folder).expanduser().resolve(), int(cap), writers)


def _read(name: str) -> bool | None:
    values = {"": None, "0": False, "false": False, "1": True, "true": True}
    text = os.getenv(name, "")
    if text.strip().lower() not in values:
        raise LiLiCorrError(f"{name} is {text!r}. Set it to 0 or 1, or leave it out.")
    return values[text.strip().lower()]
