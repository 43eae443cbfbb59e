"""The lattice: all that later stages know of a drafter."""

from typing import NamedTuple

from torch import Tensor


class Lattice(NamedTuple):
    tokens: Tensor
    """[N, S, K]: the candidates of each slot."""
    log_probs: Tensor
    """[N, S, K, K]: log P(candidate j at slot s | candidate i at slot s-1)."""


def from_scores(tokens: Tensor, marginals: Tensor, scores: Tensor) -> Lattice:
    """The lattice of a head's scores [N, S, K, K], given the log-marginals [N, S, K].

    The head's softmax sums to one over the candidates even where the true token is not among
    them, so each slot is discounted by its coverage: the candidates' full-vocabulary mass.
    """
    return Lattice(tokens, scores.log_softmax(dim=-1) + coverage_of(marginals))


def coverage_of(marginals: Tensor) -> Tensor:
    return marginals.logsumexp(dim=-1).clamp(max=0.0)[..., None, None]


def from_marginals(tokens: Tensor, marginals: Tensor) -> Lattice:
    """The lattice of a drafter without a head: a slot does not depend on the one before it."""
    return Lattice(tokens, marginals.unsqueeze(2).expand(-1, -1, tokens.shape[-1], -1))
