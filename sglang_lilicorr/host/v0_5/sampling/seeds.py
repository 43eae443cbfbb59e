"""A request's seed. It draws what SGLang's deterministic mode draws for that request alone.

SGLang ignores seeds outside that mode. Inside it, a neighbour's top-p changes a seeded text, and
min-p stops the server.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

import torch
from sglang.srt.layers import sampler
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.utils import async_h2d
from torch import Tensor

from sglang_lilicorr.kernels.filters import Filters, draw_by_rank, truncate

_DETERMINISTIC_DEFAULT = 42  # SGLang's.


def seed_of(req: Req) -> int | None:
    params = req.sampling_params
    if params.top_k == 1:
        return None
    if params.sampling_seed is None and get_exec().deterministic.enable_deterministic_inference:
        return _DETERMINISTIC_DEFAULT
    return params.sampling_seed


def with_seeds(
    info: SamplingBatchInfo, reqs: list[Req], width: int, spares_probs: bool
) -> SamplingBatchInfo:
    """A copy of `info`, whose requests have `width` rows each, for `draw_seeded`.

    With `spares_probs`, the sampler reads its probabilities again after the draw.
    """
    info = dataclasses.replace(info, sampling_seed=None)
    info.lilicorr_seeds, info.lilicorr_spares_probs = defaultdict(list), spares_probs
    for place, req in enumerate(reqs):
        if (seed := seed_of(req)) is not None:
            params = req.sampling_params
            is_filtered = (params.top_k, params.top_p, params.min_p) != (TOP_K_ALL, 1, 0)
            rows = range(place * width, (place + 1) * width)
            info.lilicorr_seeds[is_filtered] += [(row, seed) for row in rows]
    return info


def draw_seeded(
    original: Callable[..., tuple[Tensor, object]],
    probs: Tensor,
    info: SamplingBatchInfo,
    positions: Tensor,
    is_unfiltered: bool,
) -> tuple[Tensor, object]:
    """`original` draws the unseeded rows. This also spares a tree the torch backend's sort."""
    filters, seeded = Filters(info.top_ks, info.top_ps, info.min_ps), []
    for is_filtered, pairs in getattr(info, "lilicorr_seeds", {}).items():
        rows, seeds = (
            async_h2d(x, dtype=torch.long, device=probs.device) for x in zip(*pairs, strict=True)
        )
        if is_filtered:
            drawn = draw_by_rank(probs, filters, positions, rows, seeds)
        else:
            drawn = sampler.sampling_from_probs_torch(probs[rows], seeds, positions[rows])
        seeded.append((rows, drawn))
    if not is_unfiltered and not getattr(info, "lilicorr_spares_probs", True) and _would_sort(info):
        truncate(probs, filters)
        is_unfiltered = True
    tokens, capture = original(probs, info, positions, is_unfiltered)
    for rows, drawn in seeded:
        tokens[rows] = drawn.to(tokens.dtype)
    return tokens, capture


def _would_sort(info: SamplingBatchInfo) -> bool:
    has_top_k = info.max_top_k is not None and info.max_top_k < info.vocab_size
    return get_exec().kernel.sampling_backend == "pytorch" and not has_top_k
