"""The target's answers on disk: a safetensors file for each batch, read one answer at a time."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.hf_target.generate import Answer

_FIELDS = ("tokens", "aux_hidden", "top_ids", "top_log_probs")
_STORED_AS = {name: name for name in _FIELDS} | {"aux_hidden": "taps"}
"""The names in a shard of format 1."""


@dataclass(frozen=True)
class Cost:
    """Work done. `seconds` is a share of the wall clock, so it adds up over processes."""

    tokens: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.tokens + other.tokens,
            self.seconds + other.seconds,
            self.cpu_seconds + other.cpu_seconds,
        )


@dataclass(frozen=True, slots=True)
class Entry:
    """Where one answer lies. `key` is a hash of its prompt."""

    path: Path
    offset: int
    length: int
    start: int
    key: int

    def read(self) -> Answer:
        tokens, aux_hidden, top_ids, top_log_probs = map(self.field, _FIELDS)
        return Answer(tokens.long(), self.start, aux_hidden, top_ids, top_log_probs)

    def teacher(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The answer's own rows of `top_ids` and `top_log_probs`."""
        return self.field("top_ids")[self.start :], self.field("top_log_probs")[self.start :]

    def field(self, name: str) -> torch.Tensor:
        with safe_open(self.path, "pt") as shard:
            rows: torch.Tensor = shard.get_slice(_STORED_AS[name])[
                self.offset : self.offset + self.length
            ]
            return rows.clone()


def write_shard(path: Path, answers: Sequence[Answer], cost: Cost) -> None:
    tensors = {
        stored: torch.cat([getattr(answer, name) for answer in answers])
        for name, stored in _STORED_AS.items()
    }
    index = [
        (len(a.tokens), a.start, zlib.crc32(a.tokens[: a.start].numpy().tobytes())) for a in answers
    ]
    with replacing(path, is_private=True) as scratch:
        save_file(tensors, scratch, {"index": json.dumps(index), "cost": json.dumps(asdict(cost))})


def shard_cost(path: Path) -> Cost:
    with safe_open(path, "pt") as shard:
        return Cost(**json.loads(shard.metadata()["cost"]))


def list_entries(folder: Path) -> list[Entry]:
    """Every answer in the folder's shards that has a token to draft after its first."""
    entries = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            index = json.loads(shard.metadata()["index"])
        offsets = accumulate((row[0] for row in index), initial=0)
        entries += [Entry(path, at, *row) for at, row in zip(offsets, index, strict=False)]
    return [entry for entry in entries if entry.length - entry.start >= 2]
