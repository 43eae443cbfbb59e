"""Stores the target's answers in shards: one safetensors file for each batch."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.hf_target.generate import Answer

_FIELDS = ("tokens", "aux_hidden", "top_ids", "top_log_probs")
_STORED_AS = {name: name for name in _FIELDS} | {"aux_hidden": "taps"}
"""Each field of an answer, with its tensor's name in a shard."""


@dataclass(frozen=True)
class Cost:
    """Counts the work that went into some answers.

    `seconds` is the wall clock divided by the processes at work, so that it adds up over them.
    """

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
    """Says where one answer lies, so that it can be read when it is needed."""

    path: Path
    offset: int
    """The shard's row that holds the first token of the prompt."""
    length: int
    """The tokens of the prompt and the answer together."""
    start: int
    """The tokens of the prompt."""
    key: int
    """A hash of the prompt."""
    _: KW_ONLY
    is_given: bool = False

    def read(self) -> Answer:
        tokens, aux_hidden, top_ids, top_log_probs = map(self.field, _FIELDS)
        return Answer(
            tokens.long(), self.start, aux_hidden, top_ids, top_log_probs, is_given=self.is_given
        )

    def teacher(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `top_ids` and `top_log_probs` without the prompt's rows."""
        return self.field("top_ids")[self.start :], self.field("top_log_probs")[self.start :]

    def field(self, name: str) -> torch.Tensor:
        """Read this answer's rows of one tensor, which `name` gives as a field of `Answer`."""
        end = self.offset + self.length
        with safe_open(self.path, "pt") as shard:
            rows: torch.Tensor = shard.get_slice(_STORED_AS[name])[self.offset : end]
            return rows.clone()


def write_shard(path: Path, answers: Sequence[Answer], cost: Cost) -> None:
    """Store the answers end to end. The metadata has each one's length, start and key, in order."""
    tensors = {
        stored: torch.cat([getattr(answer, name) for answer in answers])
        for name, stored in _STORED_AS.items()
    }
    index = [(len(answer.tokens), answer.start, _key_of(answer)) for answer in answers]
    metadata = {"index": json.dumps(index), "cost": json.dumps(asdict(cost))}
    if answers[0].is_given:  # A shard never mixes given answers with the target's.
        metadata["given"] = "true"
    with replacing(path, is_private=True) as scratch:
        save_file(tensors, scratch, metadata)


def _key_of(answer: Answer) -> int:
    return zlib.crc32(answer.tokens[: answer.start].numpy().tobytes())


def shard_cost(path: Path) -> Cost:
    with safe_open(path, "pt") as shard:
        return Cost(**json.loads(shard.metadata()["cost"]))


def list_entries(folder: Path) -> list[Entry]:
    """List every answer in the folder's shards that has a token to draft after its first."""
    entries = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            metadata = shard.metadata()
        offset = 0
        for length, start, key in json.loads(metadata["index"]):
            entries.append(Entry(path, offset, length, start, key, is_given="given" in metadata))
            offset += length
    return [entry for entry in entries if entry.length - entry.start >= 2]
