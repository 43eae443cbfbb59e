"""A recording on disk: a description, and one safetensors file for each request."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.envs import RECORD
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.marker import Marker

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
    """Begin a recording of the target and layers in `facts`, or continue one of the same."""
    marker = _marker(folder)
    try:
        stored = marker.claim(facts)
        for name, value in facts.items():
            if stored.get(name) != value:
                raise LiLiCorrError(
                    f"{folder} was recorded with the {name} {stored.get(name)}, not {value}. "
                    f"{marker.fix}"
                )
        folder.chmod(0o700)
        (folder / REQUESTS).mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise marker.cannot_write(error) from None


def check_readable(folder: Path) -> None:
    """Refuse a recording that this user cannot open, or that has another format."""
    try:
        _marker(folder).read()
    except OSError as error:
        raise LiLiCorrError(
            f"The recording in {folder} cannot be read ({error.strerror}). Run this as the "
            "server's user, where that folder has the same path."
        ) from None


def _marker(folder: Path) -> Marker:
    owner = "a server that records"
    return Marker(folder / DESCRIPTION, FORMAT, owner, RECORD.name, is_private=True)
