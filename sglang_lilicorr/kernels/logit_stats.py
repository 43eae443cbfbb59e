"""All that an unmasking rule needs of the logits, without a softmax tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel

_CELLS_AT_ONCE = 1 << 18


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
    weights = shifted.clamp(min=-80).exp_()
    total = weights.sum(1)
    entropy = total.log() - weights.mul_(shifted.clamp(min=-80)).sum(1) / total
    shifted[:, excluded].fill_(-torch.inf)
    first, top = shifted.max(1)
    second = shifted.scatter_(1, top.unsqueeze(1), -torch.inf).amax(1)
    confidence = first.exp() / total
    return LogitStats(
        top, confidence, confidence - second.exp() / total, entropy, peak[:, 0], total
    )
