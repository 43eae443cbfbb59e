"""What the split attentions read of SGLang's layers and batches."""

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
from sglang_lilicorr.host.diffusion.config import is_causal
from sglang_lilicorr.kernels.near_attention import Scales

_MOST_ROWS = 2**20


def nodes_mask(forward_batch: ForwardBatch) -> Tensor | None:
    """[N, Q, Q]: which nodes each node sees, if the batch has trees or causal rows."""
    spec_info = forward_batch.spec_info
    if forward_batch.forward_mode.is_dllm_extend() and (flags := causal_rows()) is not None:
        rows = forward_batch.batch_size
        places = torch.arange(len(forward_batch.input_ids) // rows, device=flags.device)
        return ((places <= places.unsqueeze(1)) | (flags[:rows, None, None] == 0)).byte()
    if not forward_batch.forward_mode.is_target_verify() or spec_info.custom_mask is None:
        return None
    requests, width = forward_batch.batch_size, spec_info.draft_token_num
    return spec_info.custom_mask[: requests * width * width].view(requests, width, width)


@cache
def causal_rows() -> Tensor | None:
    """A flag for each row of a diffusion forward, if the model reads known text causally."""
    config = DllmConfig.from_server_args(get_server_args())
    if not is_causal(config):
        return None
    return torch.zeros(_MOST_ROWS, dtype=torch.long, device=get_device().device)


def layers_of(runner: ModelRunner) -> list[RadixAttention]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


def window_of(layer: RadixAttention) -> int:
    """Positions back from a query's own; negative for all."""
    return layer.sliding_window_size or -1


def in_window_pool(pool: KVCache, layer: RadixAttention) -> bool:
    return isinstance(pool, SWAKVPool) and pool.layers_mapping[layer.layer_id][1]


def to_window_pool(pool: SWAKVPool, slots: Tensor) -> Tensor:
    """A negative slot stays so."""
    return pool.translate_loc_from_full_to_swa(slots.clamp(min=0)).where(slots >= 0, -1)


def scales_of(layer: RadixAttention, sinks: Tensor | None = None) -> Scales:
    keys, values = layer.k_scale_float or 1.0, layer.v_scale_float or 1.0
    return Scales(layer.scaling * keys, values, layer.logit_cap, sinks)


def store_kv(
    pool: KVCache,
    layer: RadixAttention,
    forward_batch: ForwardBatch,
    k: Tensor | None,
    v: Tensor | None,
    window_slots: Tensor | None = None,
) -> None:
    """A layer that shares another's KV has none. `window_slots` are in the sliding-window pool."""
    if k is not None:
        where = pools.where_to_write(forward_batch, layer, window_slots)
        pool.set_kv_buffer(layer, where, k, v, layer.k_scale, layer.v_scale)
