"""A sampled softmax. On a CPU the full LM head would cost more than the rest of the drafter."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.training.shards import Entry


class Shortlist(NamedTuple):
    tokens: Tensor
    """[V']: the tokens whose logits are computed."""
    log_weights: Tensor
    """[V']: minus the log of each one's chance to be listed, which makes the partition unbiased."""
    columns: Tensor
    """[V]: the place of each token that was certain to be listed, and -1 for the others."""


class ShortlistSampler:
    """Lists the tokens that a batch needs, and about `size` others, frequent ones more often."""

    def __init__(self, entries: Iterable[Entry], vocab_size: int, size: int) -> None:
        counts = torch.full((vocab_size,), 0.5, dtype=torch.float64)
        for entry in entries:
            ids, log_probs = entry.teacher()
            counts.index_add_(0, ids.flatten(), log_probs.double().exp().flatten())
        chances = counts.pow(0.75)
        for _ in range(20):  # Those that reach 1 leave their excess to the rest.
            chances = (chances * size / chances.sum()).clamp(max=1)
        self._chances = chances.float()

    def draw(self, needed: Tensor, generator: torch.Generator) -> Shortlist:
        chances = self._chances.index_fill(0, needed.flatten(), 1.0)
        tokens = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        columns = torch.full((len(chances),), -1)
        columns[tokens] = torch.arange(len(tokens))
        return Shortlist(tokens, -chances[tokens].log(), columns.where(chances == 1, -1))
