"""A request's seed. It draws what SGLang's deterministic mode draws for that request alone.

SGLang ignores seeds outside that mode. Inside it, a neighbour's top-p changes a seeded text, and
min-p stops the server.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.utils import async_h2d
from torch import Tensor

_DETERMINISTIC_DEFAULT = 42  # SGLang's.


def seed_of(req: Any) -> int | None:
    params = req.sampling_params
    if params.top_k == 1:
        return None
    if params.sampling_seed is None and get_exec().deterministic.enable_deterministic_inference:
        return _DETERMINISTIC_DEFAULT
    return params.sampling_seed


def with_seeds(info: Any, reqs: list[Any], width: int) -> Any:
    """A copy of `info`, whose requests have `width` rows each, for `draw_seeded`."""
    info = dataclasses.replace(info, sampling_seed=None)
    info.lilicorr_seeds = defaultdict(list)
    for place, req in enumerate(reqs):
        if (seed := seed_of(req)) is not None:
            params = req.sampling_params
            is_filtered = (params.top_k, params.top_p, params.min_p) != (TOP_K_ALL, 1, 0)
            rows = range(place * width, (place + 1) * width)
            info.lilicorr_seeds[is_filtered] += [(row, seed) for row in rows]
    return info


def draw_seeded(
    original: Callable[..., Any], self: Any, probs: Tensor, info: Any, positions: Tensor, *rest: Any
) -> Any:
    """Around `Sampler._sample_from_probs`."""
    tokens, capture = original(self, probs, info, positions, *rest)
    for is_filtered, pairs in getattr(info, "lilicorr_seeds", {}).items():
        rows, seeds = async_h2d(pairs, dtype=torch.long, device=probs.device).T.contiguous()
        own = probs[rows]
        if is_filtered:
            own *= own >= own.amax(-1, keepdim=True) * info.min_ps[rows, None]
            drawn = sampler.top_k_top_p_min_p_sampling_from_probs_torch(
                own, info.top_ks[rows], info.top_ps[rows], None, False, seeds, positions[rows]
            )
        else:
            drawn = sampler.sampling_from_probs_torch(own, seeds, positions[rows])
        tokens[rows] = drawn.to(tokens.dtype)
    return tokens, capture
