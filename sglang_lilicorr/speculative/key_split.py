"""Splits a request's keys between an attention library's kernel, which takes no mask, and ours.

The *far* keys are one range of committed tokens that a query sees whole, so the library can read
them. The *near* keys are a fixed number of others, which our kernel reads under a mask: those at
the edge of a sliding window, the latest committed ones, and those of the step itself.

Throughout, `tree_mask` [N, Q, Q] says which of the step's tokens each of them sees, and `lengths`
[N] counts the committed tokens. A node's position, and so its window, goes by its depth.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.near_attention import Near


def depths_of(tree_mask: Tensor) -> Tensor:
    """Return each node's depth [N, Q]. In a chain or in the drafter's block, that is its index."""
    return tree_mask.tril(-1).sum(-1)


def near_in_window(
    table: Tensor, rows: Tensor, lengths: Tensor, tree_mask: Tensor, window: int, has_far: bool
) -> Near:
    """Return the near keys of a sliding-window layer: the tree's, and those of its window.

    Without `has_far`, they cover the whole window. With it, a library reads the committed keys from
    `length + i - window` on for node i, as if the tree were a chain. A node whose depth is less
    than its index sees further back, and only those keys are added. That needs `window >= Q`.
    """
    width = tree_mask.shape[1]
    depths = depths_of(tree_mask).unsqueeze(2)
    node = torch.arange(width, device=tree_mask.device)
    farthest = window if has_far else min(window, table.shape[1])
    committed_keys = width if has_far else farthest
    # This is how far each of the committed keys lies before the root.
    distance = farthest - torch.arange(committed_keys, device=tree_mask.device)
    sees_committed = distance + depths <= window
    if has_far:
        sees_committed &= distance + node.unsqueeze(1) > window
    visible = torch.cat([sees_committed.byte(), tree_mask * (depths - depths.mT <= window)], dim=2)
    positions = lengths.unsqueeze(1) + torch.cat([-distance, node])
    slots = table[rows.unsqueeze(1), positions.clamp(min=0)]
    return Near(slots.where(positions >= 0, -1), visible)


def in_chunks(lengths: Tensor, tree_mask: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Restrict a tree's mask for chunked attention, in which a token sees only its own chunk.

    Also return [N, Q]: the nodes that lie past the root's chunk, and so see no committed token.
    """
    chunks = (lengths.unsqueeze(1) + depths_of(tree_mask)) // chunk
    visible = tree_mask * (chunks.unsqueeze(2) == chunks.unsqueeze(1))
    return visible, chunks > chunks[:, :1]


class KeySplit(NamedTuple):
    """Splits the keys for a library that plans its work on the host, such as FlashInfer.

    Without waiting for the device, the host knows a request's length only as of one step ago. The
    far keys therefore end at the *settled* tokens: those that the host knows to be committed.
    """

    width: int
    """The number of queries of each request."""
    lag: int
    """The most committed tokens that can follow the settled ones."""
    window: int
    """How many positions a query sees before its own. If this is negative, it sees all."""

    def far_start(self, settled: Tensor) -> Tensor:
        """Return where the far keys start. They end at `settled`, which may be on any device."""
        if self.window < 0:
            return torch.zeros_like(settled)
        # Only these many settled keys are sure to be inside the window of even the deepest node.
        seen_by_all = max(0, self.window - self.lag - self.width)
        return (settled - seen_by_all).clamp(min=0)

    def near(
        self, table: Tensor, rows: Tensor, settled: Tensor, lengths: Tensor, tree_mask: Tensor
    ) -> Near:
        """Return the keys after the settled ones, and those of the window before the far ones."""
        offsets = torch.arange(self.lag + self.width, device=lengths.device)
        positions = settled.unsqueeze(1) + offsets
        is_read = positions < lengths.unsqueeze(1) + self.width
        if self.window >= 0:
            edge = positions - self.window
            is_edge = (edge >= 0) & (edge < self.far_start(settled).unsqueeze(1))
            positions = torch.cat([edge, positions], 1)
            is_read = torch.cat([is_edge, is_read], 1)

        # This is each key's index in the tree. It is negative for a committed token.
        node = (positions - lengths.unsqueeze(1)).unsqueeze(1)
        index = node.clamp(0, self.width - 1).expand(-1, self.width, -1)
        visible = tree_mask.gather(2, index).masked_fill_(node < 0, 1)
        if self.window >= 0:
            depths = depths_of(tree_mask)
            key_depths = depths.gather(1, index[:, 0]).unsqueeze(1).where(node >= 0, node)
            visible *= key_depths >= depths.unsqueeze(2) - self.window
            # The slots before the root's window may have been freed, so they are not even read.
            is_read &= node[:, 0] >= -self.window
        slots = table[rows.unsqueeze(1), positions * is_read]
        return Near(slots.where(is_read, -1), visible)
