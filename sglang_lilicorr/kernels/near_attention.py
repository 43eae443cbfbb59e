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
    """[N * Q, heads], float32, with any strides: the log-sum-exp, or minus infinity for no key."""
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


@kernel
def attend_near(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far, near: Near, scales: Scales
) -> Tensor:
    """[N * Q, heads, D], for queries of that shape and caches [slots, KV heads, D]."""
    if on_triton(queries):
        return attend_near_triton(queries, keys, values, *far, *near, *scales)
    return attend_near_torch(queries, keys, values, far, near, scales)


def attend_near_torch(
    queries: Tensor, keys: Tensor, values: Tensor, far: Far, near: Near, scales: Scales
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
    far_score = (far.log_mass * far.log_unit).reshape(*scores.shape[:-1], 1)
    weights = torch.cat([far_score, scores], dim=-1).softmax(-1)
    mixed = torch.einsum("nqhgt,nthd->nqhgd", weights[..., 1:], v) * scales.values
    before = far.output.reshape(mixed.shape).where(far_score > -torch.inf, 0.0)
    return (mixed + weights[..., :1] * before).reshape(far.output.shape).to(queries.dtype)
