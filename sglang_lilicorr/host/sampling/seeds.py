"""How each request's tokens are drawn. Its way never changes, since its drafts look ahead.

With a seed, it draws what SGLang's deterministic mode draws for that request alone. SGLang ignores
seeds outside that mode. Inside it, a neighbour's top-p changes a seeded text, and min-p stops the
server. Without a seed, it gets a secret one, so that the drafter can see its noise.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto

import torch
from sglang.srt.layers import sampler
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import TOP_K_ALL, SamplingParams
from sglang.srt.utils import async_h2d
from torch import Tensor

from sglang_lilicorr.host.compat.installed import sampling
from sglang_lilicorr.host.request_state import request_state_of
from sglang_lilicorr.interfaces import Noise
from sglang_lilicorr.kernels.filters import Filters, draw_by_rank, truncate
from sglang_lilicorr.kernels.noise import BINS, draw_by_bin

_DETERMINISTIC_DEFAULT = 42  # SGLang's.


class _Way(Enum):
    BY_TOKEN = auto()
    BY_RANK = auto()
    """SGLang's seeded sampler keys its noise so under a filter."""
    BY_BIN = auto()
    STOCK = auto()


def noise_of(req: Req) -> Noise:
    if req.sampling_params.top_k == 1:
        return Noise(0, 0, 0.0)
    way, seed = _way_of(req)
    bins = {_Way.BY_TOKEN: TOP_K_ALL, _Way.BY_BIN: BINS}.get(way, 0)
    return Noise(seed, bins, req.sampling_params.temperature)


def has_other_filters(params: SamplingParams) -> bool:
    """With min-p, FlashInfer filters by turns. Another plugin's backend may do anything."""
    backend = get_exec().kernel.sampling_backend
    return backend != "pytorch" and (
        backend != "flashinfer" or (_has_cut(params) and params.min_p > 0)
    )


def _has_cut(params: SamplingParams) -> bool:
    return (params.top_k, params.top_p) != (TOP_K_ALL, 1)


def _way_of(req: Req) -> tuple[_Way, int]:
    params = req.sampling_params
    seed, has_cut = params.sampling_seed, _has_cut(params)
    if seed is None and get_exec().deterministic.enable_deterministic_inference:
        seed = _DETERMINISTIC_DEFAULT
    if seed is not None and params.top_k != 1:
        return _Way.BY_RANK if has_cut or params.min_p else _Way.BY_TOKEN, seed
    if has_other_filters(params):
        return _Way.STOCK, 0
    req_state = request_state_of(req)
    if req_state.secret_seed is None:  # Replicas start from one --random-seed.
        replica = get_parallel().dp_rank or 0
        req_state.secret_seed = int(torch.randint(2**62, (), device="cpu")) ^ replica
    return _Way.BY_BIN, req_state.secret_seed


def with_seeds(
    info: SamplingBatchInfo, reqs: list[Req], width: int, spares_probs: bool
) -> SamplingBatchInfo:
    """A copy of `info`, whose requests have `width` rows each, for `draw_rows`.

    With `spares_probs`, the sampler reads its probabilities again after the draw.
    """
    info = sampling.without_seeds_or_processors(info)
    info.lilicorr_seeds, info.lilicorr_spares_probs = defaultdict(list), spares_probs
    for place, req in enumerate(reqs):
        way, seed = _way_of(req)
        rows = range(place * width, (place + 1) * width)
        info.lilicorr_seeds[way] += [(row, seed) for row in rows]
    return info


def draw_rows(
    original: Callable[..., tuple[Tensor, object]],
    probs: Tensor,
    info: SamplingBatchInfo,
    positions: Tensor,
    is_unfiltered: bool,
) -> Tensor:
    ways = getattr(info, "lilicorr_seeds", {})
    if not ways or _Way.STOCK in ways:
        tokens, _ = original(probs, info, positions, is_unfiltered)
    else:
        tokens = probs.new_empty(len(probs), dtype=torch.int32)
    filters = Filters(info.top_ks, info.top_ps, info.min_ps)
    for way in (way for way in (_Way.BY_TOKEN, _Way.BY_RANK, _Way.BY_BIN) if way in ways):
        rows, seeds = (
            async_h2d(x, dtype=torch.long, device=probs.device)
            for x in zip(*ways[way], strict=True)
        )
        if way is _Way.BY_TOKEN:
            drawn = sampler.sampling_from_probs_torch(probs[rows], seeds, positions[rows])
        elif way is _Way.BY_RANK:
            drawn = draw_by_rank(probs, filters, positions, rows, seeds)
        else:
            if not is_unfiltered:
                probs = probs.clone() if info.lilicorr_spares_probs else probs
                truncate(probs, filters)
            drawn = draw_by_bin(probs, positions, rows, seeds)
        tokens[rows] = drawn.to(tokens.dtype)
    return tokens
