"""The most probable paths of a lattice, as a tree. A chain is a tree without siblings."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.drafting_native import grow_native
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.kernels.tree_triton import IMPOSSIBLE, grow_triton
from sglang_lilicorr.tree.lattice import Lattice

_SURE_LEVELS = 4
"""Most trees are this deep."""


class Tree(NamedTuple):
    """Q nodes a request. Node 0 is the bonus token, and a parent stands before its children."""

    tokens: Tensor
    """[N, Q]"""
    parents: Tensor
    """[N, Q]; the bonus token is its own parent."""
    depths: Tensor
    """[N, Q]; 0 for the bonus token."""
    ancestors: Tensor
    """[N, Q, Q]; True at (i, j) if j is i or an ancestor of i."""

    def first(self, width: int) -> "Tree":
        tokens, parents, depths, ancestors = (part[:, :width] for part in self)
        return Tree(tokens, parents, depths, ancestors[..., :width])


def chain(tokens: Tensor) -> Tree:
    """The tree without siblings that `tokens` [N, Q] form."""
    depths = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
    return Tree(tokens, (depths - 1).clamp(min=0), depths, depths[:, None] <= depths[:, :, None])


def max_width(depth: int, fanout: int) -> int:
    """The number of nodes in the full tree, the bonus token included."""
    return sum(fanout**level for level in range(depth + 1))


@kernel
def grow(bonus_tokens: Tensor, lattice: Lattice, width: int, fanout: int) -> Tree:
    """The root and the `width - 1` most probable paths, with at most `fanout` children a node.

    The expected accepted length is the sum of the nodes' path probabilities, so this tree is the
    best of its size. Nodes stand in order of probability, so its first nodes are the best tree of
    theirs. At `fanout` 1 it is the greedy walk.
    """
    if on_triton(bonus_tokens):
        return Tree(*grow_triton(bonus_tokens, *lattice, width, fanout))
    if on_native(bonus_tokens):
        return Tree(*grow_native(bonus_tokens, *lattice, width, fanout))
    return grow_torch(bonus_tokens, lattice, width, fanout)


def grow_torch(bonus_tokens: Tensor, lattice: Lattice, width: int, fanout: int) -> Tree:
    slots, topk = lattice.tokens.shape[1:]
    # No step may raise a path's score, or a child could be taken without its parent.
    steps = lattice.log_probs.nan_to_num(nan=IMPOSSIBLE).clamp(IMPOSSIBLE, 0.0)
    steps, successors = steps.topk(min(fanout, topk))
    children = steps.shape[-1]

    # Only a level's best `width - 1` paths can be among the best of all levels.
    last = torch.zeros_like(bonus_tokens).unsqueeze(1)
    scores, tokens = [steps.new_zeros(last.shape)], [bonus_tokens.unsqueeze(1)]
    parents, depths = [last], [last]
    level_start = 0
    for slot in range(slots):
        rows = last.unsqueeze(-1).expand(-1, -1, children)
        extended = (scores[-1].unsqueeze(-1) + steps[:, slot].gather(1, rows)).flatten(1)
        best, index = extended.topk(min(width - 1, extended.shape[1]))
        if slot >= _SURE_LEVELS and _is_out_of_reach(best, scores, width):
            break
        parents.append(level_start + index // children)
        level_start += last.shape[1]
        last = successors[:, slot].gather(1, rows).flatten(1).gather(1, index)
        scores.append(best)
        tokens.append(lattice.tokens[:, slot].gather(1, last))
        depths.append(torch.full_like(last, slot + 1))

    # The sort is stable, so a parent stays ahead of a child that ties with it.
    order = torch.cat(scores, 1).argsort(dim=1, descending=True, stable=True)
    kept = order[:, :width]
    parent = order.argsort(dim=1).gather(1, torch.cat(parents, 1).gather(1, kept))
    return Tree(
        tokens=torch.cat(tokens, 1).gather(1, kept),
        parents=parent,
        depths=torch.cat(depths, 1).gather(1, kept),
        ancestors=ancestors_of(parent, len(scores) - 1),
    )


def _is_out_of_reach(level: Tensor, scores: list[Tensor], width: int) -> bool:
    """Whether every tree is full of better paths. Only a CPU can ask that without a sync."""
    return level.is_cpu and bool(((torch.cat(scores, 1) >= level[:, :1]).sum(1) >= width).all())


def ancestors_of(parents: Tensor, depth: int) -> Tensor:
    """Each round doubles how far up a node sees."""
    width = parents.shape[1]
    seen = torch.eye(width, dtype=torch.bool, device=parents.device).expand(len(parents), -1, -1)
    for _ in range(depth.bit_length()):
        seen = seen | seen.gather(1, parents.unsqueeze(-1).expand(-1, -1, width))
        parents = parents.gather(1, parents)
    return seen


def links_of(parents: Tensor) -> tuple[Tensor, Tensor]:
    """Each node's first child and next sibling, both [N, Q]; -1 where it has none."""
    node = torch.arange(parents.shape[1], device=parents.device)
    is_later = node > node.unsqueeze(1)
    is_child = is_later & (parents.unsqueeze(1) == node.unsqueeze(1))
    is_sibling = is_later & (parents.unsqueeze(1) == parents.unsqueeze(2)) & (node > 0).unsqueeze(1)
    first = torch.where(torch.stack([is_child, is_sibling]), node, len(node)).amin(-1)
    children, siblings = torch.where(first < len(node), first, -1)
    return children, siblings
