"""A tree as the inputs of the target's forward."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.layout_triton import lay_out_triton
from sglang_lilicorr.tree.growth import Tree


class TreeMask(NamedTuple):
    """The attention mask, at a fixed address. A step writes Q x Q cells for each request."""

    buffer: Tensor
    """Flat, uint8: Q rows for each request, one request after another."""
    spans_prefix: bool
    """A row has L cells before the nodes' Q. They must be ones, so all are between steps."""

    def erase(self, cells: Tensor) -> None:
        if self.spans_prefix:
            self.buffer.index_fill_(0, cells, 1)


class Layout(NamedTuple):
    tokens: Tensor
    """[N, Q]"""
    positions: Tensor
    """[N, Q]: the committed length plus the node's depth."""
    cells: Tensor
    """[N * Q * Q]: those written in the mask."""


@kernel
def lay_out(tree: Tree, width: int, lengths: Tensor, mask: TreeMask) -> Layout:
    """The tree's first `width` nodes, after `lengths` committed tokens."""
    if on_triton(lengths):
        parts = tree.tokens, tree.depths, tree.ancestors
        return Layout(*lay_out_triton(*parts, width, lengths, *mask))
    return lay_out_torch(tree, width, lengths, mask)


def lay_out_torch(tree: Tree, width: int, lengths: Tensor, mask: TreeMask) -> Layout:
    tokens, _, depths, ancestors = tree.first(width)
    prefix = lengths * mask.spans_prefix
    row = prefix + width
    first = (row.cumsum(0) - row) * width + prefix
    node = torch.arange(width, device=lengths.device)
    cells = (first[:, None, None] + row[:, None, None] * node[:, None] + node).flatten()
    mask.buffer.scatter_(0, cells, ancestors.flatten().to(torch.uint8))
    return Layout(tokens.clone(), lengths.unsqueeze(1) + depths, cells)
