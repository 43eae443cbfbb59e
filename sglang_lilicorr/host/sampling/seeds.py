"""Decides how each request's tokens are drawn, and draws them.

A request with a seed draws what SGLang's deterministic mode would draw for that request alone.
SGLang itself ignores seeds outside that mode. Inside it, another request's top-p changes a seeded
text, and min-p stops the server.

A request without a seed gets a secret one, so that the drafter can know the noise of its draws.
A request never changes its method. Its drafts have already looked at the noise of later positions,
so replacing that noise would bias its text.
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

_DETERMINISTIC_SEED = 42  # SGLang's deterministic mode gives this to a request without a seed.


class _DrawMethod(Enum):
    """What a draw's noise is a hash of, besides the seed and the position."""

    BY_TOKEN = auto()
    """The token's id, as in SGLang's seeded sampler without a filter."""
    BY_RANK = auto()
    """The token's rank by probability, as in SGLang's seeded sampler under a filter."""
    BY_BIN = auto()
    """The token's bin, which takes fewer hashes. See `kernels.noise`."""
    STOCK = auto()
    """There is no hash. SGLang's sampling backend draws with its own random numbers."""


def noise_of(req: Req) -> Noise:
    """Return what the drafter can know of the noise in this request's draws."""
    if req.sampling_params.top_k == 1:
        return Noise(0, 0, 0.0)
    method, seed = _method_and_seed(req)
    # Under BY_TOKEN each token is a bin. With 0 bins, the drafter does not know the noise.
    bins = {_DrawMethod.BY_TOKEN: TOP_K_ALL, _DrawMethod.BY_BIN: BINS}.get(method, 0)
    return Noise(seed, bins, req.sampling_params.temperature)


def has_other_filters(params: SamplingParams) -> bool:
    """Whether SGLang's sampling backend might leave other tokens than our filters do."""
    backend = get_exec().kernel.sampling_backend
    if backend == "flashinfer":
        # With min-p, FlashInfer applies the filters one after another instead of jointly.
        return _has_top_k_or_p(params) and params.min_p > 0
    return backend != "pytorch"  # Another plugin's backend may do anything.


def _has_top_k_or_p(params: SamplingParams) -> bool:
    return (params.top_k, params.top_p) != (TOP_K_ALL, 1)


def _method_and_seed(req: Req) -> tuple[_DrawMethod, int]:
    params = req.sampling_params
    seed = params.sampling_seed
    if seed is None and get_exec().deterministic.enable_deterministic_inference:
        seed = _DETERMINISTIC_SEED
    if seed is not None and params.top_k != 1:
        is_filtered = _has_top_k_or_p(params) or params.min_p
        return (_DrawMethod.BY_RANK if is_filtered else _DrawMethod.BY_TOKEN), seed
    if has_other_filters(params):
        return _DrawMethod.STOCK, 0
    req_state = request_state_of(req)
    if req_state.secret_seed is None:
        # All replicas start from the same --random-seed, so their rank is mixed in.
        replica = get_parallel().dp_rank or 0
        req_state.secret_seed = int(torch.randint(2**62, (), device="cpu")) ^ replica
    return _DrawMethod.BY_BIN, req_state.secret_seed


def with_seeds(
    info: SamplingBatchInfo, reqs: list[Req], width: int, keep_probs: bool
) -> SamplingBatchInfo:
    """Return a copy of `info` that tells `draw_rows` the method and the seed of each row.

    Each request has `width` rows. Set `keep_probs` if the sampler will read its probabilities again
    after the draw, which must then leave them unchanged.
    """
    info = sampling.without_seeds_or_processors(info)
    info.lilicorr_seeds = defaultdict(list)
    info.lilicorr_keep_probs = keep_probs
    for index, req in enumerate(reqs):
        method, seed = _method_and_seed(req)
        rows = range(index * width, (index + 1) * width)
        info.lilicorr_seeds[method] += [(row, seed) for row in rows]
    return info


def draw_rows(
    original: Callable[..., tuple[Tensor, object]],
    probs: Tensor,
    info: SamplingBatchInfo,
    positions: Tensor,
    is_unfiltered: bool,
) -> Tensor:
    """Draw a token for each row of `probs`, by the method that `with_seeds` chose for it.

    `original` is SGLang's draw. It runs on the whole batch if any row's method is STOCK, or if
    `info` did not come from `with_seeds`. The rows of the other methods are then drawn again.
    """
    seeds_by_method = getattr(info, "lilicorr_seeds", {})
    if not seeds_by_method or _DrawMethod.STOCK in seeds_by_method:
        tokens, _ = original(probs, info, positions, is_unfiltered)
    else:
        tokens = probs.new_empty(len(probs), dtype=torch.int32)
    filters = Filters(info.top_ks, info.top_ps, info.min_ps)
    # BY_BIN comes last, since it may truncate `probs` in place.
    for method in (_DrawMethod.BY_TOKEN, _DrawMethod.BY_RANK, _DrawMethod.BY_BIN):
        if method not in seeds_by_method:
            continue
        host_rows, host_seeds = zip(*seeds_by_method[method], strict=True)
        rows = async_h2d(host_rows, dtype=torch.long, device=probs.device)
        seeds = async_h2d(host_seeds, dtype=torch.long, device=probs.device)
        if method is _DrawMethod.BY_TOKEN:
            drawn = sampler.sampling_from_probs_torch(probs[rows], seeds, positions[rows])
        elif method is _DrawMethod.BY_RANK:
            drawn = draw_by_rank(probs, filters, positions, rows, seeds)
        else:
            if not is_unfiltered:
                probs = probs.clone() if info.lilicorr_keep_probs else probs
                truncate(probs, filters)
            drawn = draw_by_bin(probs, positions, rows, seeds)
        tokens[rows] = drawn.to(tokens.dtype)
    return tokens
