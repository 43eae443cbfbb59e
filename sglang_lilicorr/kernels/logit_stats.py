"""All that an unmasking rule needs of the logits, without a softmax tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel

_CELLS_AT_ONCE, _SPAN = 1 << 18, 512


class LogitStats(NamedTuple):
    """Each [rows]. The softmax is over every token, but `top` is never the excluded one."""

    top: Tensor
    confidence: Tensor
    margin: Tensor
    entropy: Tensor
    peak: Tensor
    total: Tensor
    """A token's probability is exp(logit - peak) / total."""


@kernel
def logit_stats(logits: Tensor, excluded: int) -> LogitStats:
    """Of float32 logits [rows, V]. Ties go to the lowest token."""
    if not logits.is_cuda:
        return logit_stats_torch(logits, excluded)
    from sglang_lilicorr.kernels.logit_stats_triton import logit_stats_triton

    top, floats = logit_stats_triton(logits, excluded)
    return LogitStats(top, *floats)


def logit_stats_torch(logits: Tensor, excluded: int) -> LogitStats:
    """The kernel's twin. It takes as many rows at a time as stay in a core's cache."""
    rows = max(1, _CELLS_AT_ONCE // logits.shape[1])
    parts = [_of_rows(some, excluded) for some in logits.split(rows)]
    return LogitStats(*map(torch.cat, zip(*parts, strict=True)))


def _of_rows(logits: Tensor, excluded: int) -> LogitStats:
    peak = logits.amax(1, keepdim=True)
    # No weight may underflow: that is slow, and would tie tokens far below an excluded peak.
    shifted = (logits - peak).nan_to_num_(nan=-1e30, neginf=-1e30)
    floored = shifted.clamp(min=-80)
    total = (weights := floored.exp()).sum(1)
    entropy = total.log() - weights.mul_(floored).sum(1) / total
    shifted[:, excluded].fill_(-torch.inf)
    first, top = _max(shifted)
    second = shifted.scatter_(1, top.unsqueeze(1), -torch.inf).amax(1)
    confidence = first.exp() / total
    return LogitStats(
        top, confidence, confidence - second.exp() / total, entropy, peak[:, 0], total
    )


def _max(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows.max(1)`. A CPU finds a value far sooner than its place, so it searches one span."""
    whole = rows.shape[1] // _SPAN * _SPAN
    spans = rows[:, :whole].unflatten(1, (whole // _SPAN, _SPAN)).amax(2)
    span = torch.cat([spans, rows[:, max(whole - 1, 0) :].amax(1, keepdim=True)], 1).argmax(1)
    places = (span.unsqueeze(1) * _SPAN + torch.arange(_SPAN, device=rows.device)).clamp_(
        max=rows.shape[1] - 1
    )
    best, at = rows.gather(1, places).max(1, keepdim=True)
    return best[:, 0], places.gather(1, at)[:, 0]
