"""A sampled chain with rejection sampling: the tree's rival at a temperature above zero."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.drafting.tree import Tree, chain
from sglang_lilicorr.kernels.filters import Filters, truncate
from sglang_lilicorr.kernels.tree_triton import IMPOSSIBLE


class Proposal(NamedTuple):
    """The distribution that each drafted token was drawn from."""

    candidates: Tensor
    """[N, S, K]"""
    probs: Tensor
    """[N, S, K]"""


def sample_chain(
    bonus_tokens: Tensor, lattice: Lattice, width: int, temperatures: Tensor, uniforms: Tensor
) -> tuple[Tree, Proposal]:
    """A walk through the lattice at `temperatures` [N, 1], drawn with `uniforms` [N, S, K]."""
    candidates, steps = (part[:, : width - 1] for part in lattice)
    steps = steps.nan_to_num(nan=IMPOSSIBLE).clamp(IMPOSSIBLE, 0.0)
    probs = (steps / temperatures[..., None, None]).softmax(-1)
    successors = (probs / _waits(uniforms.unsqueeze(2).clone())).argmax(-1)
    walk = [torch.zeros_like(bonus_tokens).unsqueeze(1)]
    for slot in successors.unbind(1):
        walk.append(slot.gather(1, walk[-1]))
    ranks = torch.stack(walk, dim=1)
    tokens = torch.cat(
        [bonus_tokens.unsqueeze(1), candidates.gather(2, ranks[:, 1:])[..., 0]], dim=1
    )

    taken = probs.take_along_dim(ranks[:, :-1, :, None], dim=2)[:, :, 0]
    return chain(tokens), Proposal(candidates, taken)


def reject_or_keep(probs: Tensor, tokens: Tensor, proposal: Proposal) -> Tensor:
    """Target tokens [N, Q] for a chain's `tokens`, each an exact draw from `probs` [N, Q, V].

    A drafted token stays with probability p / q. Otherwise the draw is from what p has over q,
    which is never that token. `probs` is used up.
    """
    drafted = tokens[:, 1:, None]
    q = (proposal.probs * (proposal.candidates == drafted)).sum(-1, keepdim=True)
    is_kept = torch.rand_like(q) * q < probs.gather(2, drafted)
    likeliest = probs.argmax(-1)
    candidates, mass = (F.pad(part, (0, 0, 0, 1)) for part in proposal)
    rest = probs.scatter_add_(2, candidates, -mass).clamp_(min=0)
    race, target_tokens = rest.div_(_waits(torch.rand_like(rest))).max(-1)
    target_tokens = target_tokens.where(race > 0, likeliest)  # Rounding may leave no rest.
    target_tokens[:, :-1] = torch.where(is_kept, drafted, target_tokens[:, :-1, None])[..., 0]
    return target_tokens


def softmax_within(logits: Tensor, temperatures: Tensor, filters: Filters | None) -> Tensor:
    """The probabilities that `logits` [N, Q, V] give under each request's own settings."""
    probs = (logits / temperatures.unsqueeze(1)).softmax(-1)
    if filters is not None:
        each = (part.repeat_interleave(probs.shape[1]) for part in filters)
        truncate(probs.flatten(0, 1), Filters(*each))
        probs /= probs.sum(-1, keepdim=True)
    return probs


def _waits(uniforms: Tensor) -> Tensor:
    """For an exponential race, in place. A weight of zero never wins it."""
    return uniforms.clamp_(min=1e-30).log_().neg_().clamp_(min=1e-30)
