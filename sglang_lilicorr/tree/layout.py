"""Turns a tree into the inputs of the target's forward: tokens, positions and a mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.layout_triton import lay_out_triton
from sglang_lilicorr.tree.growth import Tree


class TreeMask(NamedTuple):
    """Holds the attention mask at a fixed address, where a captured graph can read it.

    A step writes only Q x Q cells for each request: those that say which nodes see each other.
    """

    buffer: Tensor
    """A flat uint8 tensor with Q rows for each request, one request after another."""
    spans_prefix: bool
    """Whether each row starts with a cell for every committed token. Those cells must be ones."""

    def erase(self, cells: Tensor) -> None:
        """Set the cells that a step wrote back to one, as the next step's prefix may lie there."""
        if self.spans_prefix:
            self.buffer.index_fill_(0, cells, 1)


class Layout(NamedTuple):
    """Holds the target's inputs for a tree, and says where its mask was written."""

    tokens: Tensor
    """[N, Q]"""
    positions: Tensor
    """[N, Q]: the committed length plus the node's depth."""
    cells: Tensor
    """[N * Q * Q]: the indices of the cells that were written in the mask."""


@kernel
def lay_out(tree: Tree, width: int, lengths: Tensor, mask: TreeMask) -> Layout:
    """Place the tree's first `width` nodes after `lengths` committed tokens, and write `mask`."""
    if on_triton(lengths):
        parts = tree.tokens, tree.depths, tree.ancestors
        return Layout(*lay_out_triton(*parts, width, lengths, *mask))
    return lay_out_torch(tree, width, lengths, mask)


def lay_out_torch(tree: Tree, width: int, lengths: Tensor, mask: TreeMask) -> Layout:
    tokens, _, depths, ancestors = tree.first(width)
    prefix = lengths * mask.spans_prefix
    row_length = prefix + width
    first_cell = (row_length.cumsum(0) - row_length) * width + prefix
    node = torch.arange(width, device=lengths.device)
    row_starts = first_cell[:, None, None] + row_length[:, None, None] * node[:, None]
    cells = (row_starts + node).flatten()
    mask.buffer.scatter_(0, cells, ancestors.flatten().to(torch.uint8))
    return Layout(tokens.clone(), lengths.unsqueeze(1) + depths, cells)
