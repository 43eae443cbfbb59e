"""Splits a request's keys by what the host knows, which is its length up to one step ago.

The far keys are a range that the host can name and that every query sees. The near keys are a
fixed number of others: those at the edge of a sliding window, the latest, and the step's own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.near_attention import Near


class Reach(NamedTuple):
    width: int
    """Queries a request."""
    lag: int
    """The most committed tokens that follow the `settled` ones."""
    window: int
    """Positions back from a query's own; negative for all."""

    def far_start(self, settled: Tensor) -> Tensor:
        """The far keys run from here to `settled`, on the host or on the device."""
        if self.window < 0:
            return torch.zeros_like(settled)
        return (settled - max(0, self.window - self.lag - self.width)).clamp(min=0)

    def near(
        self, table: Tensor, rows: Tensor, settled: Tensor, lengths: Tensor, own: Tensor
    ) -> Near:
        """`own` [N, Q, Q] says which of the step's tokens each sees, after `lengths` committed."""
        offsets = torch.arange(self.lag + self.width, device=lengths.device)
        positions = settled.unsqueeze(1) + offsets
        is_read = positions < lengths.unsqueeze(1) + self.width
        if self.window >= 0:
            edge = positions - self.window
            is_edge = (edge >= 0) & (edge < self.far_start(settled).unsqueeze(1))
            positions, is_read = torch.cat([edge, positions], 1), torch.cat([is_edge, is_read], 1)

        node = (positions - lengths.unsqueeze(1)).unsqueeze(1)
        index = node.clamp(0, self.width - 1).expand(-1, self.width, -1)
        visible = own.gather(2, index).masked_fill_(node < 0, 1)
        if self.window >= 0:
            visible *= node >= offsets[: self.width, None] - self.window
            is_read &= node[:, 0] >= -self.window  # Older slots may have been freed.
        slots = table[rows.unsqueeze(1), positions * is_read]
        return Near(slots.where(is_read, -1), visible)
