"""Which path of a tree the target wrote itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree


class Path(NamedTuple):
    nodes: Tensor
    """[N, depth + 1]: the accepted node at each depth. Past `lengths`, column j holds j."""
    lengths: Tensor
    """[N]: accepted nodes, the seed included, which is also the number of new tokens."""
    tokens: Tensor
    """[N, depth + 1]: the target's token after each of `nodes`."""


def accept(tree: Tree, picks: Tensor, depth: int) -> Path:
    """A node survives if its token is its parent's pick and its parent survives.

    `picks` [N, Q] is the target's own draw after each node. Every token returned is such a draw,
    so the result is exact at any temperature. Siblings differ, so the survivors form one path.
    """
    wrong = (tree.tokens != picks.gather(1, tree.parents)) & (tree.depths > 0)
    alive = ~(tree.ancestors & wrong.unsqueeze(1)).any(dim=-1)

    requests, width = picks.shape
    spare = depth + 1
    nodes = torch.arange(spare + 1, device=picks.device).repeat(requests, 1)
    index = torch.arange(width, device=picks.device).expand(requests, -1)
    nodes = nodes.scatter_(1, torch.where(alive, tree.depths, spare), index)[:, :spare]
    return Path(nodes, alive.sum(dim=1), picks.gather(1, nodes))
