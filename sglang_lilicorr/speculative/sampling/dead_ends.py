"""Handles *dead ends*: positions at which a grammar or a logit processor has ruled out every token.

A sampler cannot draw from such a row. A dead end off the accepted path does not matter, and one on
it ends only that request. Any other way to rule out every token is refused when a request arrives.
"""

from torch import Tensor

_MAX_LOGIT = 1e30
"""This replaces a logit of infinity, which forces a token but would turn a softmax into NaN."""


def clear(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Make every row of `logits` [N, Q, V] safe to draw from. Return [N, Q]: the dead ends."""
    peaks = logits.clamp_(max=_MAX_LOGIT).amax(-1)
    is_dead = ~(peaks / temperatures).isfinite()
    logits.masked_fill_(is_dead.unsqueeze(-1), 0.0)
    return is_dead
