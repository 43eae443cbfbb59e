"""Grows a tree from the most probable paths of a lattice. A chain is a tree without siblings."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.drafting_native import grow_native
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.kernels.tree_triton import IMPOSSIBLE, grow_triton
from sglang_lilicorr.tree.lattice import Lattice

_USUAL_DEPTH = 4
"""Most trees are this deep, so `grow_torch` asks whether it can stop only at deeper levels."""


class Tree(NamedTuple):
    """Holds Q draft nodes for each request.

    Node 0 is the root, which is the bonus token. A parent always comes before its children.
    """

    tokens: Tensor
    """[N, Q]"""
    parents: Tensor
    """[N, Q]: the index of each node's parent. The root is its own parent."""
    depths: Tensor
    """[N, Q]: the distance from the root."""
    ancestors: Tensor
    """[N, Q, Q]: true at (i, j) if j is i or an ancestor of i."""

    def first(self, width: int) -> "Tree":
        """Return the narrower tree that the first `width` nodes form, as a view."""
        if self.tokens.shape[1] == width:
            return self
        tokens, parents, depths, ancestors = (part[:, :width] for part in self)
        return Tree(tokens, parents, depths, ancestors[..., :width])


def chain(tokens: Tensor) -> Tree:
    """Return the tree without siblings that `tokens` [N, Q] form."""
    depths = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
    parents = (depths - 1).clamp(min=0)
    ancestors = depths[:, None] <= depths[:, :, None]
    return Tree(tokens, parents, depths, ancestors)


def max_width(depth: int, fanout: int) -> int:
    """Return the number of nodes in the full tree, the root included."""
    return sum(fanout**level for level in range(depth + 1))


@kernel
def grow(bonus_tokens: Tensor, lattice: Lattice, width: int, fanout: int) -> Tree:
    """Pick the root and the `width - 1` most probable paths, with at most `fanout` children each.

    The expected accepted length is the sum of the nodes' path probabilities, so this tree is the
    best of its size. The nodes are sorted by probability, so the first n of them are the best tree
    of size n. With a `fanout` of 1, the result is the greedy chain.
    """
    if on_triton(bonus_tokens):
        tokens, parents, depths = (
            bonus_tokens.new_empty(len(bonus_tokens), width) for _ in range(3)
        )
        ancestors = tokens.new_empty(*tokens.shape, width, dtype=torch.bool)
        tree = Tree(tokens, parents, depths, ancestors)
        grow_into(tree, bonus_tokens, lattice, fanout)
        return tree
    if on_native(bonus_tokens):
        return Tree(*grow_native(bonus_tokens, *lattice, width, fanout))
    return grow_torch(bonus_tokens, lattice, width, fanout)


def grow_into(tree: Tree, bonus_tokens: Tensor, lattice: Lattice, fanout: int) -> None:
    """Overwrite the contiguous `tree` with the result of `grow` at its width."""
    if on_triton(bonus_tokens):
        grow_triton(tree, bonus_tokens, *lattice, fanout)
        return
    grown = grow(bonus_tokens, lattice, tree.tokens.shape[1], fanout)
    for buffer, result in zip(tree, grown, strict=True):
        buffer.copy_(result)


def grow_torch(bonus_tokens: Tensor, lattice: Lattice, width: int, fanout: int) -> Tree:
    slots, topk = lattice.tokens.shape[1:]
    # No transition may raise a path's score, or a child could be picked without its parent.
    transitions = lattice.log_probs.nan_to_num(nan=IMPOSSIBLE).clamp(IMPOSSIBLE, 0.0)
    transitions, successors = transitions.topk(min(fanout, topk))
    children = transitions.shape[-1]

    # This is a beam search, since only a level's best `width - 1` paths can be among the best of
    # all levels. `beam` holds the candidate at which each path of the latest level ends. The four
    # lists get one tensor for each level, starting with the root's.
    beam = torch.zeros_like(bonus_tokens).unsqueeze(1)
    scores = [transitions.new_zeros(beam.shape)]
    tokens = [bonus_tokens.unsqueeze(1)]
    parents = [beam]
    depths = [beam]
    level_start = 0
    for slot in range(slots):
        rows = beam.unsqueeze(-1).expand(-1, -1, children)
        extended = (scores[-1].unsqueeze(-1) + transitions[:, slot].gather(1, rows)).flatten(1)
        best, index = extended.topk(min(width - 1, extended.shape[1]))
        if slot >= _USUAL_DEPTH and _is_out_of_reach(best, scores, width):
            break
        parents.append(level_start + index // children)
        level_start += beam.shape[1]
        beam = successors[:, slot].gather(1, rows).flatten(1).gather(1, index)
        scores.append(best)
        tokens.append(lattice.tokens[:, slot].gather(1, beam))
        depths.append(torch.full_like(beam, slot + 1))

    # The sort is stable, so a parent stays ahead of a child that ties with it.
    order = torch.cat(scores, 1).argsort(dim=1, descending=True, stable=True)
    kept = order[:, :width]
    sorted_index = order.argsort(dim=1)
    kept_parents = sorted_index.gather(1, torch.cat(parents, 1).gather(1, kept))
    return Tree(
        tokens=torch.cat(tokens, 1).gather(1, kept),
        parents=kept_parents,
        depths=torch.cat(depths, 1).gather(1, kept),
        ancestors=ancestors_of(kept_parents, len(scores) - 1),
    )


def _is_out_of_reach(level: Tensor, scores: list[Tensor], width: int) -> bool:
    """True if every request has `width` paths already that are as good as this level's best.

    Asking that would make the host wait for a GPU, so there the answer is always no.
    """
    if not level.is_cpu:
        return False
    better_paths = (torch.cat(scores, 1) >= level[:, :1]).sum(1)
    return bool((better_paths >= width).all())


def ancestors_of(parents: Tensor, depth: int) -> Tensor:
    """Compute `Tree.ancestors` for a tree of at most this depth."""
    width = parents.shape[1]
    seen = torch.eye(width, dtype=torch.bool, device=parents.device).expand(len(parents), -1, -1)
    # This is pointer jumping: each round doubles how far up the tree a node sees.
    for _ in range(depth.bit_length()):
        seen = seen | seen.gather(1, parents.unsqueeze(-1).expand(-1, -1, width))
        parents = parents.gather(1, parents)
    return seen


def links_of(parents: Tensor) -> tuple[Tensor, Tensor]:
    """Return each node's first child and next sibling, both [N, Q], with -1 where it has none."""
    node = torch.arange(parents.shape[1], device=parents.device)
    is_later = node > node.unsqueeze(1)
    is_child = is_later & (parents.unsqueeze(1) == node.unsqueeze(1))
    is_sibling = is_later & (parents.unsqueeze(1) == parents.unsqueeze(2)) & (node > 0).unsqueeze(1)
    first = torch.where(torch.stack([is_child, is_sibling]), node, len(node)).amin(-1)
    children, siblings = torch.where(first < len(node), first, -1)
    return children, siblings
