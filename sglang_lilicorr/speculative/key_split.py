"""Splits a request's keys between a library's kernel, which takes no mask, and ours.

The far keys are a range that the library can name. The near keys are a fixed number of others:
those at the edge of a sliding window, the latest, and the step's own. Windows go by depth.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.near_attention import Near


def depths_of(own: Tensor) -> Tensor:
    """[N, Q]. In a chain, or a block that sees all of itself, that is a token's index."""
    return own.tril(-1).sum(-1)


def near_in_window(
    table: Tensor, rows: Tensor, lengths: Tensor, own: Tensor, window: int, has_far: bool
) -> Near:
    """A tree's own keys, and all of its window unless a library reads the far keys.

    Those of node i are the committed keys from `length + i - window`, and then `window >= Q`.
    """
    width, depths = own.shape[1], depths_of(own).unsqueeze(2)
    node = torch.arange(width, device=own.device)
    farthest = window if has_far else min(window, table.shape[1])
    back = farthest - torch.arange(width if has_far else farthest, device=own.device)
    in_edge = back + depths <= window
    if has_far:
        in_edge &= back + node.unsqueeze(1) > window
    visible = torch.cat([in_edge.byte(), own * (depths - depths.mT <= window)], dim=2)
    positions = lengths.unsqueeze(1) + torch.cat([-back, node])
    slots = table[rows.unsqueeze(1), positions.clamp(min=0)]
    return Near(slots.where(positions >= 0, -1), visible)


def in_chunks(lengths: Tensor, own: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Under chunked attention: which nodes each sees, and [N, Q] who has left the root's chunk."""
    chunks = (lengths.unsqueeze(1) + depths_of(own)) // chunk
    return own * (chunks.unsqueeze(2) == chunks.unsqueeze(1)), chunks > chunks[:, :1]


class KeySplit(NamedTuple):
    """For a library that plans on the host, which knows a length only up to one step ago."""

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
            depths = depths_of(own)
            after = depths.gather(1, index[:, 0]).unsqueeze(1).where(node >= 0, node)
            visible *= after >= depths.unsqueeze(2) - self.window
            is_read &= node[:, 0] >= -self.window  # Older slots may have been freed.
        slots = table[rows.unsqueeze(1), positions * is_read]
        return Near(slots.where(is_read, -1), visible)
