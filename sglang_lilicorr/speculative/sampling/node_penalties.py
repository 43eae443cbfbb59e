"""Penalties at each node of a tree, which count that node's own ancestors."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.speculative.sampling.chunks import chunks
from sglang_lilicorr.tree.growth import Tree


class Rates(NamedTuple):
    """Each [N, 1, 1]."""

    frequency: Tensor
    presence: Tensor
    repetition: Tensor


def penalise(logits: Tensor, counts: Tensor, rates: Rates) -> None:
    """In place. `counts` says how often the answer has had each token, and broadcasts."""
    is_seen = counts > 0
    logits.sub_(rates.frequency * counts + rates.presence * is_seen)
    factor = torch.where(is_seen, rates.repetition, 1.0)
    for some in chunks(logits):
        negative = logits[some].clamp(max=0).mul_(factor[some])
        logits[some].clamp_(min=0).div_(factor[some]).add_(negative)


def penalise_tree(logits: Tensor, counts: Tensor, rates: Rates, tree: Tree) -> None:
    """`logits` [N, Q, V], given `counts` [N, 1, V] of the answer before the bonus token.

    Nodes differ only at the tree's own tokens, so no node needs counts of its own for the rest.
    """
    tokens = tree.tokens.unsqueeze(1).expand_as(tree.ancestors)
    on_the_way = tree.ancestors.float() @ (tokens == tokens.mT).float()
    own = logits.gather(2, tokens)
    penalise(own, counts.gather(2, tokens[:, :1]) + on_the_way, rates)
    penalise(logits, counts, rates)
    logits.scatter_(2, tokens, own)


def forbid(logits: Tensor, tokens: Tensor, where: Tensor) -> None:
    """Rule out each request's `tokens` [N, M] at the nodes `where` [N, Q]."""
    index = tokens.unsqueeze(1).expand(-1, logits.shape[1], -1)
    logits.scatter_(2, index, logits.gather(2, index).masked_fill(where.unsqueeze(-1), -torch.inf))
