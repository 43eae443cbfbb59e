"""A part of the LM head for the drafter alone. The target still draws from all tokens."""

import torch
from torch import Tensor

from sglang_lilicorr.kernels.linear import linear
from sglang_lilicorr.kernels.top_k import TopK

_COMMON_SHARE, _RECENT_SHARE = 1 / 8, 1 / 16


class Shortlist:
    """The first ids, which a tokenizer gives to its commonest tokens, and those seen lately.

    Each rarer token has one place among the latter, from which it pushes out another.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._common, self._places = (int(len(weight) * x) for x in (_COMMON_SHARE, _RECENT_SHARE))
        # One more place takes the common tokens, and is never read.
        self._tokens = torch.arange(self._common + self._places + 1, device=weight.device)
        self._rows = weight.new_empty(self._places + 1, weight.shape[1])
        self.forget()

    def forget(self) -> None:
        recent = self._tokens[self._common :]
        recent.copy_(torch.arange(self._common, len(self._tokens), device=recent.device))
        self._rows.copy_(self._weight[recent])

    def add(self, tokens: Tensor) -> None:
        is_rare = (tokens >= self._common) & (tokens < len(self._weight))
        places = ((tokens - self._common) % self._places).where(is_rare, self._places)
        recent = self._tokens[self._common :]
        recent[places] = tokens * is_rare
        self._rows[places] = self._weight[recent[places]]  # Two tokens may have had one place.

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, parts = hidden.to(self._rows.dtype), (self._weight[: self._common], self._rows[:-1])
        return torch.cat([linear(hidden, part) for part in parts], dim=1)

    def with_ids(self, best: TopK) -> TopK:
        """For the best columns of `logits`."""
        return best._replace(tokens=self._tokens[best.tokens])
