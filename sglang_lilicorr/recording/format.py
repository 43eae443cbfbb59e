"""A recording on disk: a description, and one safetensors file for each request."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError

FORMAT = 1
DESCRIPTION, REQUESTS = "lilicorr-recording.json", "requests"
FIRST_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS = 64, 4096, 4096
"""The most that is kept. A longer prompt keeps its first tokens and its last."""
TOP_K = 16
_GROUP, _LEVELS = 32, 127
_NAME = re.compile(r"(\d{20})-([0-9a-f]{8})-(\d+)-(\d+)\.safetensors")


class Name(NamedTuple):
    """A file's name says all that a listing needs."""

    time_ns: int
    key: int
    """A hash of the prompt."""
    start: int
    """The answer's first row."""
    length: int

    def __str__(self) -> str:
        return f"{self.time_ns:020d}-{self.key:08x}-{self.start}-{self.length}.safetensors"

    @classmethod
    def parse(cls, name: str) -> "Name | None":
        if (found := _NAME.fullmatch(name)) is None:
            return None
        return cls(int(found[1]), int(found[2], 16), int(found[3]), int(found[4]))


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """To int8. A few channels are far larger than the rest, so each small group has a scale."""
    groups = rows.unflatten(-1, (-1, math.gcd(rows.shape[-1], _GROUP)))
    scales = (groups.abs().amax(-1).float() / _LEVELS).clamp(2**-24, 2**15).half()
    values = (groups / scales.float().unsqueeze(-1)).round_().clamp_(-_LEVELS, _LEVELS)
    return values.to(torch.int8).flatten(-2), scales


def expand(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float().unsqueeze(-1)).flatten(-2)


def claim(folder: Path, facts: dict[str, object]) -> None:
    """Begin a recording of the target and layers in `facts`, or go on with one."""
    fix = "Give SGLANG_LILICORR_RECORD a new or empty folder."
    try:
        if (folder / DESCRIPTION).exists():
            described = describe(folder)
            for name, value in facts.items():
                if described.get(name) != value:
                    raise LiLiCorrError(
                        f"{folder} was recorded with the {name} {described.get(name)}, not "
                        f"{value}. {fix}"
                    )
        elif folder.is_file() or any(path.stem != DESCRIPTION for path in folder.glob("*")):
            raise LiLiCorrError(f"{folder} exists and is no recording, so it is left alone. {fix}")
        else:
            with replacing(folder / DESCRIPTION, is_private=True) as scratch:
                scratch.write_text(json.dumps({"format": FORMAT} | facts, indent=2) + "\n")
        folder.chmod(0o700)
        (folder / REQUESTS).mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise LiLiCorrError(f"{folder} cannot be written ({error.strerror}). {fix}") from None


def describe(folder: Path) -> dict[str, object]:
    try:
        facts = dict(json.loads((folder / DESCRIPTION).read_bytes()))
    except OSError as error:
        raise LiLiCorrError(
            f"The recording in {folder} cannot be read ({error.strerror}). Run this as the "
            "server's user, where that folder has the same path."
        ) from None
    except (ValueError, TypeError):
        facts = {}
    if facts.get("format") != FORMAT:
        raise LiLiCorrError(
            f"{folder / DESCRIPTION} gives format {facts.get('format')}, and this version has "
            f"format {FORMAT}. Use the version that wrote it, or record in another folder."
        )
    return facts
