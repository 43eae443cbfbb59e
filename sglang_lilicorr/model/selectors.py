"""DFlash2's and DSpark's heads: a low-rank bonus for a candidate, given the token before it.

Both give [N, S, K, K] for `before` and `candidates` [N, S, K], and have their public tensor names.
"""

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig


class CandidateSelector(nn.Module):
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
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Embedding(config.logits_size, config.markov_rank)

    def forward(self, before: Tensor, candidates: Tensor) -> Tensor:
        """`before` are the target's tokens, and `candidates` rows of the drafter's LM head."""
        return self.markov_w1(before) @ self.markov_w2(candidates).mT


def tokens_before(tokens: Tensor, bonus_tokens: Tensor) -> Tensor:
    return torch.cat([bonus_tokens[:, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], dim=1)
