"""Makes drafting cheaper by giving the drafter only a part of the LM head.

The target still draws from the whole vocabulary, so the output does not change.
"""

import torch
from torch import Tensor

from sglang_lilicorr.kernels.linear import linear
from sglang_lilicorr.kernels.top_k import TopK

_COMMON_SHARE = 1 / 8
_RECENT_SHARE = 1 / 16


class Shortlist:
    """Holds the LM head's rows for the common tokens, and for the rare tokens seen lately.

    The common tokens are the lowest ids, which a tokenizer gives to its most frequent tokens. The
    rare ones are kept in a direct-mapped cache: each has one entry, from which it evicts another.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._common_count = int(len(weight) * _COMMON_SHARE)
        self._cache_size = int(len(weight) * _RECENT_SHARE)
        # The cache has a spare entry that is never read. `add` sends the tokens that it must
        # ignore there, because filtering them out would give a shape that depends on the data.
        self._tokens = torch.arange(self._common_count + self._cache_size + 1, device=weight.device)
        self._cached_rows = weight.new_empty(self._cache_size + 1, weight.shape[1])
        self.forget()

    def forget(self) -> None:
        """Reset the cache to the ids that follow the common ones, and read their rows afresh."""
        cached = self._tokens[self._common_count :]
        cached.copy_(torch.arange(self._common_count, len(self._tokens), device=cached.device))
        self._cached_rows.copy_(self._weight[cached])

    def add(self, tokens: Tensor) -> None:
        """Put the rare ones among `tokens` into the cache."""
        is_rare = (tokens >= self._common_count) & (tokens < len(self._weight))
        entries = (tokens - self._common_count) % self._cache_size
        entries = entries.where(is_rare, self._cache_size)
        cached = self._tokens[self._common_count :]
        cached[entries] = tokens * is_rare
        # Two tokens may compete for one entry, so its row is that of whichever token was stored.
        self._cached_rows[entries] = self._weight[cached[entries]]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of the common tokens, followed by those of the cached ones."""
        hidden = hidden.to(self._cached_rows.dtype)
        parts = self._weight[: self._common_count], self._cached_rows[:-1]
        return torch.cat([linear(hidden, part) for part in parts], dim=1)

    def with_ids(self, best: TopK) -> TopK:
        """Translate the best columns of `logits` to token ids."""
        return best._replace(tokens=self._tokens[best.tokens])
