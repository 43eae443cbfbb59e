"""Samples the tokens that a training step's softmax runs over.

On a CPU, the whole LM head would cost more than the rest of the drafter.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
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
        self._weights = counts.pow(0.75).float()
        self._size = size

    def draw(self, needed: Tensor, generator: torch.Generator) -> Shortlist:
        """List the `needed` tokens for certain, and draw others by priority sampling.

        That gives a list of a chosen length, so that a run's products keep to few shapes.
        """
        weights = self._weights.index_fill(0, needed.flatten(), torch.inf)
        step = max(1, self._size // 8)
        length = self._size + int(weights.isinf().sum()) // step * step
        priorities = weights / (1 - torch.rand(len(weights), generator=generator))
        # The added zero is the threshold if the list takes the whole vocabulary.
        ranked = F.pad(priorities, (0, 1)).topk(min(length, len(weights)) + 1)
        tokens = ranked.indices[:-1]
        # A token's chance to be listed is its weight over the best priority that was left out.
        chances = (weights / ranked.values[-1]).clamp(max=1)
        columns = torch.full((len(weights),), -1)
        columns[tokens] = torch.arange(len(tokens))
        return Shortlist(tokens, -chances[tokens].log(), columns.where(chances == 1, -1))
