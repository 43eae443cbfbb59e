"""Which path of a tree the target wrote itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.accept_triton import accept_triton
from sglang_lilicorr.kernels.drafting_native import accept_native
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.tree.growth import Tree


class AcceptResult(NamedTuple):
    """All that a commit needs, so that one launch makes it."""

    nodes: Tensor
    """[N, Q]: the accepted node at each depth; 0 past `lengths`."""
    tokens: Tensor
    """[N, Q]: the target's token after each of `nodes`."""
    sources: Tensor
    """[N, Q]: the slots that hold the KV of `nodes`. Past `lengths`, each slot is its own."""
    lengths: Tensor
    """[N], int32: accepted nodes with the root, which is also the number of new tokens."""
    ends: Tensor
    """[N]: the committed lengths afterwards."""
    last: Tensor
    """[N]: the last accepted node, counted through the whole batch."""
    bonus_tokens: Tensor
    """[N]: the target's token after it."""


@kernel
def accept(tree: Tree, target_tokens: Tensor, slots: Tensor, starts: Tensor) -> AcceptResult:
    """A node survives if its token is its parent's target token and its parent survives.

    `target_tokens` [N, Q] is the target's own draw after each of the tree's first Q nodes. Every
    token returned is such a draw, so the result is exact at any temperature. Of equal siblings only
    the first survives, so the survivors form one path. `slots` [N, Q] hold the nodes' KV, after
    `starts` committed tokens.
    """
    if on_triton(target_tokens):
        return AcceptResult(*accept_triton(tree, target_tokens, slots, starts))
    if on_native(target_tokens):
        inputs = tree.tokens, tree.parents, target_tokens, slots, starts
        return AcceptResult(*accept_native(*inputs))
    return accept_torch(tree, target_tokens, slots, starts)


def accept_torch(tree: Tree, target_tokens: Tensor, slots: Tensor, starts: Tensor) -> AcceptResult:
    (requests, width), target_tokens = target_tokens.shape, target_tokens.long()
    if width == 1:
        rows, roots = torch.arange(requests, device=slots.device), torch.zeros_like(target_tokens)
        lengths, bonus_tokens = torch.ones_like(rows, dtype=torch.int32), target_tokens[:, 0]
        return AcceptResult(roots, target_tokens, slots, lengths, starts + 1, rows, bonus_tokens)
    tokens, parents, depths, ancestors = tree.first(width)
    node = torch.arange(width, device=target_tokens.device)
    twins = (tokens[..., None] == tokens[:, None]) & (parents[..., None] == parents[:, None])
    repeats = twins.tril(-1)[..., 1:].any(dim=-1)
    wrong = ((tokens != target_tokens.gather(1, parents)) | repeats) & (node > 0)
    alive = ~(ancestors & wrong.unsqueeze(1)).any(dim=-1)

    lengths = alive.sum(dim=1)
    nodes = torch.zeros_like(target_tokens).scatter_add_(1, depths, node * alive)
    last = nodes.amax(dim=1) + torch.arange(0, requests * width, width, device=target_tokens.device)
    sources = slots.gather(1, torch.where(node < lengths.unsqueeze(1), nodes, node))
    ends, bonus_tokens = starts + lengths, target_tokens.flatten()[last]
    return AcceptResult(
        nodes, target_tokens.gather(1, nodes), sources, lengths.int(), ends, last, bonus_tokens
    )
