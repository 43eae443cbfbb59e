"""Positions at which no token is left, because a grammar or a processor has ruled out the last.

A sampler cannot draw from such a row. Off the accepted path it means nothing, and on it, it ends
that one request. All other ways to rule out every token are refused when a request arrives.
"""

from torch import Tensor

_FORCED = 1e30
"""Stands for a logit of infinity, which a softmax cannot take."""


def clear(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Make each row of `logits` [N, Q, V] fit to draw from. Return [N, Q]: those that were not."""
    peaks = logits.clamp_(max=_FORCED).amax(-1)
    is_dead = ~(peaks / temperatures).isfinite()
    logits.masked_fill_(is_dead.unsqueeze(-1), 0.0)
    return is_dead
