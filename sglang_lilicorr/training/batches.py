"""Cuts stored answers into training blocks. An epoch starts a block at every answer token once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.training.objective import Labels
from sglang_lilicorr.training.shards import Entry

ANCHORS = 32
"""The blocks in a sample. They share one projection of their answer's context."""
_CONTEXT_STEP = 32
"""A context is padded to a multiple of this, or of more if it is long."""
HELD_OUT_PROMPTS = 32
"""The most prompts whose answers are kept out of training, to measure acceptance on."""
_HELD_OUT_BELOW = (1 << 32) // 10
"""A tenth of all prompts have a 32-bit hash below this."""
_GAP_CHANCE = 0.3
_GAP_OCTAVES = (4, 12)
"""A gap in the positions is from 2^4 to 2^12 tokens long."""

# These number the independent random streams that one seed gives.
_ORDER_STREAM = 0
_ANCHORS_STREAM = 1
_GAP_STREAM = 2


class Sample(NamedTuple):
    """Holds some blocks of one answer."""

    answer: Answer
    anchors: Tensor
    """[A]: the anchor positions, at which the blocks start. A short answer's are repeated."""
    positions: Tensor
    """[T]: RoPE's positions for the context rows that some block sees."""

    def padded_context(self) -> tuple[Tensor, Tensor]:
        """Return the aux hidden states and their positions, padded with rows that no block sees.

        On a CPU, oneDNN builds a kernel for each new shape, which takes ten times as long as the
        product itself. So a run keeps to few shapes.
        """
        rows = len(self.positions)
        next_power_of_two = 1 << rows.bit_length()
        padding = -rows % max(_CONTEXT_STEP, next_power_of_two // 8)
        aux_hidden = F.pad(self.answer.aux_hidden[:rows], (0, 0, 0, padding))
        return aux_hidden, F.pad(self.positions, (0, padding), value=int(self.positions[-1]) + 1)


def hold_out(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Split the answers into training and held-out ones. No prompt is in both.

    About a tenth of the prompts is held out, up to `HELD_OUT_PROMPTS`, each with one answer. Only
    answers that the target wrote can be, since a server accepts no others.
    """
    written = {entry.key: entry for entry in entries if not entry.is_given}
    prompts = len({entry.key for entry in entries})
    if prompts < 2 or not written:
        raise LiLiCorrError(
            f"Training needs answers to two different prompts or more, and there are {prompts}. "
            "The target itself must have written at least one of the answers. "
            "Give more prompts, or raise --minutes or --tokens."
        )
    # A key is a hash of the prompt, so the lowest keys are a random choice. When a resumed run
    # gains answers, no prompt that it has trained on moves into that choice.
    lowest = sorted(written)[: min(HELD_OUT_PROMPTS, prompts // 2)]
    keys = [key for key in lowest if key < _HELD_OUT_BELOW] or lowest[:1]
    return [entry for entry in entries if entry.key not in keys], [written[key] for key in keys]


class Samples:
    """An endless sequence of samples, in shuffled epochs.

    In each epoch, an answer's anchor positions are shuffled and cut into *parts* of `ANCHORS`, of
    which the last wraps around. Each part is one sample.

    A sample depends only on the seed and its number, so a run can resume from that number.
    """

    def __init__(self, entries: Sequence[Entry], seed: int, window: int | None = None) -> None:
        self._entries = entries
        self._seed = seed
        self._window = window or math.inf
        counts = [math.ceil((entry.length - 1 - entry.start) / ANCHORS) for entry in entries]
        self._ends = np.cumsum(counts)
        """For each answer, the number of samples in it and all answers before it."""
        self.per_epoch = int(self._ends[-1])
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, number: int) -> Sample:
        epoch, place = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = self._random(_ORDER_STREAM, epoch).permutation(self.per_epoch)
        # The parts of all answers are numbered in a row. Find this one's answer, and which of
        # that answer's parts it is, counting from the last.
        overall_part = self._order[place]
        index = int(self._ends.searchsorted(overall_part, side="right"))
        part = self._ends[index] - 1 - overall_part

        # If a recording has deleted this answer to stay under its cap, `read` returns another one.
        # So the parts are counted again from the answer itself.
        answer = self._entries[index].read()
        all_anchors = np.arange(answer.start, len(answer.tokens) - 1)
        parts = math.ceil(len(all_anchors) / ANCHORS)
        all_anchors = self._random(_ANCHORS_STREAM, epoch, index).permutation(all_anchors)
        taken = part % parts * ANCHORS + np.arange(ANCHORS)
        if len(all_anchors) <= ANCHORS // 2:  # More than half would be repeats.
            taken = taken[: ANCHORS // 2]
        anchors = torch.from_numpy(all_anchors.take(taken, mode="wrap"))
        positions = torch.arange(int(anchors.max()))
        if answer.positions is not None:
            positions = answer.positions[positions]

        # Some samples get a gap in the prompt's positions, so that the drafter meets longer
        # distances than short texts have. No gap pushes a token out of the window.
        random = self._random(_GAP_STREAM, number)
        if random.random() < _GAP_CHANCE:
            first_moved = random.integers(answer.start)
            gap = int(2 ** random.uniform(*_GAP_OCTAVES))
            if positions[-1] + gap < self._window:
                positions[first_moved:] += gap
        return Sample(answer, anchors, positions)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *stream])


def block_labels(samples: Sequence[Sample], slots: int) -> Labels:
    """Return what the target wrote, and found likely, at each slot of the samples' blocks."""
    parts = []
    for answer, anchors, _ in samples:
        slot_positions = anchors[:, None] + torch.arange(1, slots + 1)
        # A slot past the answer's end reads the last row, and is marked as absent.
        rows = slot_positions.clamp(max=len(answer.tokens) - 1)
        top_ids = answer.top_ids[rows].long()
        top_log_probs = answer.top_log_probs[rows].float()
        # Under a given answer, the label is the token that the target would have written. It is a
        # label for this block only while the answer's tokens before it are the target's too.
        tokens = top_ids[..., 0] if answer.is_given else answer.tokens[rows]
        agrees = tokens == answer.tokens[rows]
        is_reached = F.pad(agrees[:, :-1], (1, 0), value=True).cummin(1).values
        is_reached[len(answer.tokens) - 1 - answer.start :] = False  # These anchors are repeats.
        parts.append((tokens, rows == slot_positions, top_ids, top_log_probs, is_reached))
    return Labels(*(torch.cat(field) for field in zip(*parts, strict=True)))
