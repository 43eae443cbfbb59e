"""A tree as the inputs of the target's forward."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.layout_triton import lay_out_triton


class Layout(NamedTuple):
    tokens: Tensor
    """[N, Q]"""
    positions: Tensor
    """[N, Q]: the committed length plus the node's depth."""
    mask: Tensor
    """SGLang's flat attention mask: Q rows of L + Q for each request, one request after another."""


@kernel
def lay_out(tree: Tree, width: int, lengths: Tensor, total_length: int) -> Layout:
    """The tree's first `width` nodes, after `lengths` committed tokens.

    `total_length` is the host's upper bound on `lengths.sum()`; what it adds to the mask is unread.
    """
    if on_triton(lengths):
        parts = tree.tokens, tree.depths, tree.ancestors
        return Layout(*lay_out_triton(*parts, width, lengths, total_length))
    return lay_out_torch(tree, width, lengths, total_length)


def lay_out_torch(tree: Tree, width: int, lengths: Tensor, total_length: int) -> Layout:
    tokens, _, depths, ancestors = tree.first(width)
    row = lengths + width
    first = (row.cumsum(0) - row) * width + lengths
    node = torch.arange(width, device=lengths.device)
    cells = first[:, None, None] + row[:, None, None] * node[:, None] + node
    mask = ancestors.new_ones((total_length + len(lengths) * width) * width)
    mask.scatter_(0, cells.flatten(), ancestors.flatten())
    return Layout(tokens.clone(), lengths.unsqueeze(1) + depths, mask)
