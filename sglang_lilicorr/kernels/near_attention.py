"""The second half of a split attention: a few masked keys, merged into the unmasked prefix's part.

A library's kernel reads the long prefix, which every query sees whole. So no mask grows with it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.near_attention_triton import attend_near_triton


class Far(NamedTuple):
    """Attention over the prefix alone."""

    output: Tensor
    """[N * Q, heads, D]"""
    log_mass: Tensor
    """[N * Q, heads], float32, with any strides: the log-sum-exp, or not finite for no key."""
    log_unit: float
    """What makes it a natural logarithm."""


class Near(NamedTuple):
    slots: Tensor
    """[N, T]: in the KV cache. A negative one is not read."""
    visible: Tensor
    """[N, Q, T], uint8"""


class Scales(NamedTuple):
    scores: float
    """With the keys' own scale, if the cache is quantised."""
    values: float
    cap: float
    """The soft cap on scores; 0 for none."""
    sinks: Tensor | None = None
    """[heads]: the score of a key that takes weight and has no value."""


@kernel
def attend_near(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far | None, near: Near, scales: Scales
) -> Tensor:
    """[N * Q, heads, D], for queries of that shape and caches [slots, KV heads, D]."""
    if on_triton(queries):
        output, log_mass, log_unit = far or (None, None, 1.0)
        parts = output, log_mass, log_unit, near.slots, near.visible
        return attend_near_triton(queries, keys, values, *parts, *scales)
    return attend_near_torch(queries, keys, values, far, near, scales)


def attend_near_torch(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far | None, near: Near, scales: Scales
) -> Tensor:
    is_read, groups = near.slots >= 0, (keys.shape[1], -1)
    k, v = (
        cache[near.slots.clamp(min=0)].float().where(is_read[..., None, None], 0.0)
        for cache in (keys, values)
    )
    q = queries.float().unflatten(1, groups).unflatten(0, near.visible.shape[:2])
    scores = torch.einsum("nqhgd,nthd->nqhgt", q, k) * scales.scores
    if scales.cap:
        scores = scales.cap * torch.tanh(scores / scales.cap)
    is_seen = near.visible.bool() & is_read.unsqueeze(1)
    scores = scores.where(is_seen[:, :, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scales.sinks is not None:
        total = total.logaddexp(scales.sinks.float().view(*groups, 1))
    if far is not None:
        far_score = (far.log_mass * far.log_unit).reshape(total.shape)
        has_far = far_score.isfinite()
        total = total.logaddexp(far_score).where(has_far, total)
    weights = (scores - total.clamp(min=-1e30)).exp()
    mixed = torch.einsum("nqhgt,nthd->nqhgd", weights, v) * scales.values
    if far is not None:
        mixed += (far.output.reshape(mixed.shape) * (far_score - total).exp()).where(has_far, 0.0)
    return mixed.reshape(*queries.shape[:2], -1).to(queries.dtype)
