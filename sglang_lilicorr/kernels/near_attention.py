"""Finishes an attention that is split into a long unmasked prefix and a few masked keys.

A library's kernel attends over the *far* keys: the part of the prefix that every query of a request
sees. This module attends over the *near* keys, which need a mask, such as a tree's nodes, and
merges the two results. So no mask has to grow with the prefix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.near_attention_triton import attend_near_triton


class Far(NamedTuple):
    """The result of the attention over the far keys alone."""

    output: Tensor
    """[N * Q, heads, D]"""
    log_mass: Tensor
    """[N * Q, heads], float32, any strides: the scores' log-sum-exp. Not finite without a key."""
    log_unit: float
    """The factor that turns `log_mass` into a natural logarithm, such as ln 2 for base 2."""


class Near(NamedTuple):
    """The T keys of each request that need a mask."""

    slots: Tensor
    """[N, T]: their slots in the KV cache. A negative slot is not read."""
    visible: Tensor
    """[N, Q, T], uint8: which of them each query sees."""


class Scales(NamedTuple):
    """A layer's settings for its attention scores and values."""

    scores: float
    """The softmax scale, times the keys' scale if the cache is quantised."""
    values: float
    """The values' scale if the cache is quantised, and otherwise 1."""
    cap: float
    """The soft cap on scores; 0 for none."""
    sinks: Tensor | None = None
    """[heads]: the score of a key that takes weight and has no value."""


@kernel
def attend_near(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far | None, near: Near, scales: Scales
) -> Tensor:
    """Return the attention over the far and the near keys together, as [N * Q, heads, D].

    `queries` has that shape too, and `keys` and `values` are the caches [slots, KV heads, D]. `far`
    is None if all keys are near.
    """
    if on_triton(queries):
        output, log_mass, log_unit = far or (None, None, 1.0)
        parts = output, log_mass, log_unit, near.slots, near.visible
        return attend_near_triton(queries, keys, values, *parts, *scales)
    return attend_near_torch(queries, keys, values, far, near, scales)


def attend_near_torch(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far | None, near: Near, scales: Scales
) -> Tensor:
    is_read = near.slots >= 0
    head_groups = (keys.shape[1], -1)
    k, v = (
        cache[near.slots.clamp(min=0)].float().where(is_read[..., None, None], 0.0)
        for cache in (keys, values)
    )
    q = queries.float().unflatten(1, head_groups).unflatten(0, near.visible.shape[:2])

    scores = torch.einsum("nqhgd,nthd->nqhgt", q, k) * scales.scores
    if scales.cap:
        scores = scales.cap * torch.tanh(scores / scales.cap)
    is_seen = near.visible.bool() & is_read.unsqueeze(1)
    scores = scores.where(is_seen[:, :, None, None], -torch.inf)

    # The sink and the far keys each enter the softmax's denominator as one more key.
    log_total = scores.logsumexp(-1, keepdim=True)
    if scales.sinks is not None:
        log_total = log_total.logaddexp(scales.sinks.float().view(*head_groups, 1))
    if far is not None:
        far_score = (far.log_mass * far.log_unit).reshape(log_total.shape)
        has_far = far_score.isfinite()
        log_total = log_total.logaddexp(far_score).where(has_far, log_total)
    weights = (scores - log_total.clamp(min=-1e30)).exp()
    output = torch.einsum("nqhgt,nthd->nqhgd", weights, v) * scales.values
    if far is not None:
        far_share = (far_score - log_total).exp()
        output += (far.output.reshape(output.shape) * far_share).where(has_far, 0.0)
    return output.reshape(*queries.shape[:2], -1).to(queries.dtype)
