"""From stored answers to training blocks. An epoch starts a block at every answer token once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.training.objective import Labels
from sglang_lilicorr.training.shards import Entry

ANCHORS = 32
"""Blocks that are drafted over one projection of an answer's context."""
HELD_OUT_PROMPTS = 32
_GAP_CHANCE, _GAP_OCTAVES = 0.3, (4, 12)


class Sample(NamedTuple):
    answer: Answer
    anchors: Tensor  # [A]: the anchor positions, at which the blocks start
    positions: Tensor  # [T]: of the context rows that some block sees


def hold_out(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Training and held-out answers. No prompt is in both."""
    by_prompt = {entry.key: entry for entry in entries}
    if len(by_prompt) < 2:
        raise LiLiCorrError(
            f"Training needs answers to two different prompts or more, and there are "
            f"{len(by_prompt)}. Give more prompts, or raise --minutes or --tokens."
        )
    keys = sorted(by_prompt)[: max(1, min(HELD_OUT_PROMPTS, len(by_prompt) // 10))]
    return [entry for entry in entries if entry.key > keys[-1]], [by_prompt[key] for key in keys]


class Samples:
    """An endless sequence that depends on the seed alone, so a run resumes from a number."""

    def __init__(self, entries: Sequence[Entry], seed: int) -> None:
        self._entries, self._seed = entries, seed
        self._parts = np.array([-(-(e.length - 1 - e.start) // ANCHORS) for e in entries])
        self._ends = self._parts.cumsum()
        self.per_epoch = int(self._ends[-1])
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, number: int) -> Sample:
        epoch, place = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._random(0, epoch).permutation(self.per_epoch)
        index = int(self._ends.searchsorted(self._order[place], side="right"))
        entry, part = self._entries[index], self._ends[index] - 1 - self._order[place]
        answer = entry.read()  # Another's, if a recording's cap has taken the entry's own.
        every = np.arange(answer.start, len(answer.tokens) - 1)
        parts = -(-len(every) // ANCHORS)
        every = self._random(1, epoch, index).permutation(every)
        anchors = torch.from_numpy(every[part % parts :: parts].copy())
        positions = torch.arange(int(anchors.max()))
        if answer.positions is not None:
            positions = answer.positions[positions]

        # Now and then a gap opens inside the prompt, to show distances that short data lacks.
        if (random := self._random(2, number)).random() < _GAP_CHANCE:
            positions[random.integers(answer.start) :] += int(2 ** random.uniform(*_GAP_OCTAVES))
        return Sample(answer, anchors, positions)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *stream])


def block_labels(samples: Sequence[Sample], slots: int) -> Labels:
    parts = []
    for answer, anchors, _ in samples:
        wanted = anchors[:, None] + torch.arange(1, slots + 1)
        at = wanted.clamp(max=len(answer.tokens) - 1)
        top_ids, top_log_probs = answer.top_ids[at].long(), answer.top_log_probs[at].float()
        parts.append((answer.tokens[at], at == wanted, top_ids, top_log_probs))
    return Labels(*(torch.cat(field) for field in zip(*parts, strict=True)))
