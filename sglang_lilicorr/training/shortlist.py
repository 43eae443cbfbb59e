"""Samples the tokens that a training step's softmax runs over.

On a CPU, the whole LM head would cost more than the rest of the drafter.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.training.shards import Entry


class Shortlist(NamedTuple):
    """Holds the sample of the vocabulary for one forward."""

    tokens: Tensor
    """[V']: the tokens whose logits are computed."""
    log_weights: Tensor
    """[V']: minus the log of each token's chance to be listed. It unbiases the softmax's sum."""
    columns: Tensor
    """[V]: the index in `tokens` of each token that was certain to be listed, or else -1.

    Only those can be labels, because the logits of the others include their weights.
    """


class ShortlistSampler:
    """Lists the tokens that a batch needs, and about `size` others, frequent ones more often."""

    def __init__(self, entries: Iterable[Entry], vocab_size: int, size: int) -> None:
        # Add up each token's probability under the target. The starting value and the power below
        # keep a chance for rare and unseen tokens.
        counts = torch.full((vocab_size,), 0.5, dtype=torch.float64)
        for entry in entries:
            ids, log_probs = entry.teacher()
            counts.index_add_(0, ids.flatten(), log_probs.double().exp().flatten())
        chances = counts.pow(0.75)
        # Scale the chances until they add up to `size`. Capping some at 1 leaves more for the rest.
        for _ in range(20):
            chances = (chances * size / chances.sum()).clamp(max=1)
        self._chances = chances.float()

    def draw(self, needed: Tensor, generator: torch.Generator) -> Shortlist:
        """List the `needed` tokens for certain, and each other one with its chance."""
        chances = self._chances.index_fill(0, needed.flatten(), 1.0)
        tokens = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        columns = torch.full((len(chances),), -1)
        columns[tokens] = torch.arange(len(tokens))
        return Shortlist(tokens, -chances[tokens].log(), columns.where(chances == 1, -1))
