"""Finds the path of a tree that the target would have written by itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.accept_triton import accept_triton
from sglang_lilicorr.kernels.drafting_native import accept_native
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.tree.growth import Tree


class AcceptResult(NamedTuple):
    """Describes each request's accepted path.

    Some fields follow from others. They are all here so that one kernel launch computes everything
    that the commit needs.
    """

    nodes: Tensor
    """[N, Q]: the accepted node at each depth, and 0 beyond `lengths`."""
    tokens: Tensor
    """[N, Q]: the target's token after each of `nodes`."""
    sources: Tensor
    """[N, Q]: the slots that hold the KV of `nodes`. Beyond `lengths`, a slot names itself."""
    lengths: Tensor
    """[N], int32: the accepted nodes with the root, which is also the number of new tokens."""
    ends: Tensor
    """[N]: the committed lengths after this step."""
    last: Tensor
    """[N]: the last accepted node, as an index into all N * Q nodes of the batch."""
    bonus_tokens: Tensor
    """[N]: the target's token after that node, which is the root of the next tree."""


@kernel
def accept(tree: Tree, target_tokens: Tensor, slots: Tensor, starts: Tensor) -> AcceptResult:
    """Accept each node whose parent is accepted, and whose token the target drew at that parent.

    `target_tokens` [N, Q] is the target's own draw after each of the tree's first Q nodes. Every
    token returned is such a draw, so the result is exact at any temperature. Of equal siblings only
    the first is accepted, so the accepted nodes form one path. `slots` [N, Q] hold the nodes' KV,
    after `starts` committed tokens.
    """
    if on_triton(target_tokens):
        return AcceptResult(*accept_triton(tree, target_tokens, slots, starts))
    if on_native(target_tokens):
        return AcceptResult(*accept_native(tree.tokens, tree.parents, target_tokens, slots, starts))
    return accept_torch(tree, target_tokens, slots, starts)


def accept_torch(tree: Tree, target_tokens: Tensor, slots: Tensor, starts: Tensor) -> AcceptResult:
    requests, width = target_tokens.shape
    target_tokens = target_tokens.long()
    if width == 1:
        return _accept_roots(target_tokens, slots, starts)
    tokens, parents, depths, ancestors = tree.first(width)
    node = torch.arange(width, device=target_tokens.device)

    is_equal = (tokens[..., None] == tokens[:, None]) & (parents[..., None] == parents[:, None])
    # The root is its own parent, so it is left out lest it count as its children's sibling.
    repeats_sibling = is_equal.tril(-1)[..., 1:].any(dim=-1)
    is_wrong = ((tokens != target_tokens.gather(1, parents)) | repeats_sibling) & (node > 0)
    is_accepted = ~(ancestors & is_wrong.unsqueeze(1)).any(dim=-1)

    lengths = is_accepted.sum(dim=1)
    nodes = torch.zeros_like(target_tokens).scatter_add_(1, depths, node * is_accepted)
    last = nodes.amax(dim=1) + torch.arange(0, requests * width, width, device=target_tokens.device)
    sources = slots.gather(1, torch.where(node < lengths.unsqueeze(1), nodes, node))
    ends = starts + lengths
    bonus_tokens = target_tokens.flatten()[last]
    new_tokens = target_tokens.gather(1, nodes)
    return AcceptResult(nodes, new_tokens, sources, lengths.int(), ends, last, bonus_tokens)


def _accept_roots(target_tokens: Tensor, slots: Tensor, starts: Tensor) -> AcceptResult:
    """Handle a step without a draft, in which each path is only its root."""
    rows = torch.arange(len(target_tokens), device=slots.device)
    roots = torch.zeros_like(target_tokens)
    lengths = torch.ones_like(rows, dtype=torch.int32)
    bonus_tokens = target_tokens[:, 0]
    return AcceptResult(roots, target_tokens, slots, lengths, starts + 1, rows, bonus_tokens)
