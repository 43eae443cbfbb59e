"""A sampled chain with rejection sampling: the tree's rival at a temperature above zero."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.kernels.tree_triton import IMPOSSIBLE


class Proposal(NamedTuple):
    """The distribution that each drafted token was drawn from."""

    candidates: Tensor
    """[N, S, K]"""
    probs: Tensor
    """[N, S, K]"""


def sample_chain(
    seeds: Tensor, lattice: Lattice, width: int, temperatures: Tensor, uniforms: Tensor
) -> tuple[Tree, Proposal]:
    """A walk through the lattice at `temperatures` [N, 1], drawn with `uniforms` [N, S, K]."""
    candidates, steps = (part[:, : width - 1] for part in lattice)
    steps = steps.nan_to_num(nan=IMPOSSIBLE).clamp(IMPOSSIBLE, 0.0)
    probs = (steps / temperatures[..., None, None]).softmax(-1)
    successors = _draw(probs, uniforms.unsqueeze(2))
    walk = [torch.zeros_like(seeds).unsqueeze(1)]
    for slot in successors.unbind(1):
        walk.append(slot.gather(1, walk[-1]))
    ranks = torch.stack(walk, dim=1)
    tokens = torch.cat([seeds.unsqueeze(1), candidates.gather(2, ranks[:, 1:])[..., 0]], dim=1)

    depths = torch.arange(width, device=seeds.device).repeat(len(seeds), 1)
    ancestors = depths.unsqueeze(1) <= depths.unsqueeze(2)
    taken = probs.take_along_dim(ranks[:, :-1, :, None], dim=2)[:, :, 0]
    return Tree(tokens, (depths - 1).clamp(min=0), depths, ancestors), Proposal(candidates, taken)


def reject_or_keep(probs: Tensor, tokens: Tensor, proposal: Proposal) -> Tensor:
    """Picks [N, Q] for a chain's `tokens`, each an exact draw from the target's `probs` [N, Q, V].

    A drafted token stays with probability p / q. Otherwise the pick comes from what p has over q,
    which is never that token.
    """
    drafted = tokens[:, 1:, None]
    q = (proposal.probs * (proposal.candidates == drafted)).sum(-1, keepdim=True)
    is_kept = torch.rand_like(q) * q < probs.gather(2, drafted)
    candidates, mass = (F.pad(part, (0, 0, 0, 1)) for part in proposal)
    rest = probs.scatter_add(2, candidates, -mass).clamp_(min=0)
    rest = torch.where(rest.sum(-1, keepdim=True) > 0, rest, probs)  # Rounding may leave none.
    picks = _draw(rest, torch.rand_like(rest))
    picks[:, :-1] = torch.where(is_kept, drafted, picks[:, :-1, None])[..., 0]
    return picks


def truncate(probs: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """`probs` [N, Q, V] after each request's top-k and top-p, which both see the full softmax."""
    ranked, order = probs.sort(dim=-1, descending=True)
    rank = torch.arange(probs.shape[-1], device=probs.device)
    ranked *= (rank < top_ks[:, None, None]) & (ranked.cumsum(-1) - ranked <= top_ps[:, None, None])
    return torch.empty_like(probs).scatter_(-1, order, ranked / ranked.sum(-1, keepdim=True))


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The winner of an exponential race. A weight of zero never wins."""
    return (weights / uniforms.clamp(min=1e-30).log().neg().clamp(min=1e-30)).argmax(-1)
