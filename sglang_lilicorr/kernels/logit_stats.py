"""All that an unmasking rule needs of the logits, without a softmax tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel

_CELLS_AT_ONCE, _SPAN = 1 << 20, 512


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
    """The kernel's twin."""
    whole = logits.shape[1] // _SPAN
    spans = logits[:, : whole * _SPAN].unflatten(1, (whole, _SPAN)).amax(2)
    rest = torch.arange(whole * _SPAN, logits.shape[1], device=logits.device)
    peak = torch.cat([spans, logits[:, whole * _SPAN :]], dim=1).amax(1, keepdim=True)
    total, mean = _sums(logits, peak)

    # A CPU finds a value far sooner than its place. Beside the excluded token, the best two are in
    # the three best spans, or after the last.
    best = _shifted(spans, peak).argsort(dim=1, descending=True, stable=True)[:, :3].sort().values
    ids = (best.unsqueeze(2) * _SPAN + torch.arange(_SPAN, device=logits.device)).flatten(1)
    ids = torch.cat([ids, rest.expand(len(ids), -1)], dim=1)
    shifted = _shifted(logits.gather(1, ids), peak).masked_fill_(ids == excluded, -torch.inf)
    first, place = shifted.max(1, keepdim=True)
    second = shifted.scatter_(1, place, -torch.inf).amax(1)
    confidence = first[:, 0].exp() / total
    margin, entropy = confidence - second.exp() / total, total.log() - mean
    return LogitStats(ids.gather(1, place)[:, 0], confidence, margin, entropy, peak[:, 0], total)


def _shifted(logits: Tensor, peak: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.sub(logits, peak, out=out).nan_to_num_(nan=-1e30, neginf=-1e30)


def _sums(logits: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    """The weights' sum, and the shifted logits' mean under them, a cache's worth at a time."""
    count = max(1, _CELLS_AT_ONCE // logits.shape[1])
    buffers, sums = logits.new_empty(2, *logits[:count].shape), logits.new_empty(2, len(logits))
    for some, own, into in zip(
        logits.split(count), peak.split(count), sums.split(count, 1), strict=True
    ):
        shifted, weights = buffers[:, : len(some)]
        _shifted(some, own, shifted).clamp_(min=-80)  # A weight that underflows is slow.
        torch.sum(torch.exp(shifted, out=weights), 1, out=into[0])
        torch.sum(weights.mul_(shifted), 1, out=into[1])
    return sums[0], sums[1] / sums[0]
