"""Reads masks, windows, scales and slots from SGLang's layers and batches, for our backends."""

from functools import cache

import torch
from sglang.srt.dllm.config import DllmConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_device, get_server_args
from torch import Tensor

from sglang_lilicorr.host.compat.installed import pools
from sglang_lilicorr.host.launch.diffusion_config import is_causal
from sglang_lilicorr.kernels.near_attention import Scales

_MAX_ROWS = 2**20
"""The length of `causal_rows`, which is far more than the rows of any forward."""


def nodes_mask(forward_batch: ForwardBatch) -> Tensor | None:
    """Return [N, Q, Q]: which of its request's new tokens each new token may attend to.

    It is None unless the batch holds trees, or belongs to a diffusion model that has causal rows.
    """
    spec_info = forward_batch.spec_info
    if forward_batch.forward_mode.is_dllm_extend() and (flags := causal_rows()) is not None:
        rows = forward_batch.batch_size
        offsets = torch.arange(len(forward_batch.input_ids) // rows, device=flags.device)
        causal_mask = offsets <= offsets.unsqueeze(1)
        is_bidirectional = flags[:rows, None, None] == 0
        return (causal_mask | is_bidirectional).byte()
    if not forward_batch.forward_mode.is_target_verify() or spec_info.custom_mask is None:
        return None
    requests = forward_batch.batch_size
    width = spec_info.draft_token_num
    return spec_info.custom_mask[: requests * width * width].view(requests, width, width)


@cache
def causal_rows() -> Tensor | None:
    """Return the buffer that flags each causal row of a diffusion forward.

    Its address stays fixed, so that graphs can read it. It is None unless the model reads its known
    text causally.
    """
    config = DllmConfig.from_server_args(get_server_args())
    if not is_causal(config):
        return None
    return torch.zeros(_MAX_ROWS, dtype=torch.long, device=get_device().device)


def layers_of(runner: ModelRunner) -> list[RadixAttention]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


def window_of(layer: RadixAttention) -> int:
    """Return how many positions back a query can attend, or a negative number for no limit."""
    return layer.sliding_window_size or -1


def in_window_pool(pool: KVCache, layer: RadixAttention) -> bool:
    """Whether the layer keeps its KV in a separate pool for sliding windows."""
    return isinstance(pool, SWAKVPool) and pool.layers_mapping[layer.layer_id][1]


def to_window_pool(pool: SWAKVPool, slots: Tensor) -> Tensor:
    """Translate slots of the full pool to the sliding-window pool. A negative slot becomes -1."""
    return pool.translate_loc_from_full_to_swa(slots.clamp(min=0)).where(slots >= 0, -1)


def scales_of(layer: RadixAttention, sinks: Tensor | None = None) -> Scales:
    """Return our kernel's scales for this layer, including those of a quantised KV cache."""
    key_scale = layer.k_scale_float or 1.0
    value_scale = layer.v_scale_float or 1.0
    return Scales(layer.scaling * key_scale, value_scale, layer.logit_cap, sinks)


def store_kv(
    pool: KVCache,
    layer: RadixAttention,
    forward_batch: ForwardBatch,
    k: Tensor | None,
    v: Tensor | None,
    window_slots: Tensor | None = None,
) -> None:
    """Write the new tokens' KV to the pool. `window_slots` are their sliding-window pool slots.

    A layer that shares another layer's KV passes None for `k`, and writes nothing.
    """
    if k is not None:
        location = pools.where_to_write(forward_batch, layer, window_slots)
        pool.set_kv_buffer(layer, location, k, v, layer.k_scale, layer.v_scale)
