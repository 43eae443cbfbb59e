"""DFlash2's and DSpark's heads add a low-rank term to a candidate, given the token before it.

Both take `before` and `candidates` [N, S, K], and return the terms [N, S, K, K].
Their tensors have the public names.
"""

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig


class CandidateSelector(nn.Module):
    """DFlash2's head, whose term also depends on the slot's hidden state."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        table = (config.vocab_size, config.selector_rank)
        self.predecessor_codebook = nn.Parameter(torch.zeros(table))
        self.successor_codebook = nn.Parameter(torch.zeros(table))
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, before: Tensor, candidates: Tensor, slot_hidden: Tensor) -> Tensor:
        gate = self.hidden_projection(slot_hidden).unsqueeze(2)
        return (self.predecessor_codebook[before] * gate) @ self.successor_codebook[candidates].mT


class MarkovHead(nn.Module):
    """DSpark's head, which is a bigram table in two factors."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Embedding(config.logits_size, config.markov_rank)

    def forward(self, before: Tensor, candidates: Tensor) -> Tensor:
        """Look up `before` by the target's ids, and `candidates` by the drafter's LM head rows."""
        return self.markov_w1(before) @ self.markov_w2(candidates).mT


def tokens_before(tokens: Tensor, bonus_tokens: Tensor) -> Tensor:
    """Return the candidates [N, S, K] of the slot before. Slot 0 follows the bonus token."""
    return torch.cat([bonus_tokens[:, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], dim=1)
