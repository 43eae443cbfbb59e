"""Our environment variables. SGLang has no seam for new flags."""

import os
from dataclasses import dataclass, fields

from sglang_lilicorr.errors import LiLiCorrError

PREFIX = "SGLANG_LILICORR_"


@dataclass(frozen=True)
class Envs:
    """None leaves the choice to us."""

    head: bool | None = None
    lookup: bool | None = None
    calibrate: bool | None = None
    shortlist: bool | None = None
    sampled_chain: bool | None = None
    """It is accepted, and has no effect."""

    @classmethod
    def read(cls) -> "Envs":
        return cls(**{field.name: _read(PREFIX + field.name.upper()) for field in fields(cls)})


def _read(name: str) -> bool | None:
    values = {"": None, "0": False, "false": False, "1": True, "true": True}
    text = os.getenv(name, "")
    if text.strip().lower() not in values:
        raise LiLiCorrError(f"{name} is {text!r}. Set it to 0 or 1, or leave it out.")
    return values[text.strip().lower()]
