"""What the split attentions read of SGLang's layers and batches."""

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVCache, KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_lilicorr.kernels.near_attention import Scales


def nodes_mask(forward_batch: ForwardBatch) -> Tensor | None:
    """[N, Q, Q]: which nodes each node sees, if the batch verifies trees."""
    spec_info = forward_batch.spec_info
    if not forward_batch.forward_mode.is_target_verify() or spec_info.custom_mask is None:
        return None
    requests, width = forward_batch.batch_size, spec_info.draft_token_num
    return spec_info.custom_mask[: requests * width * width].view(requests, width, width)


def scales_of(layer: RadixAttention) -> Scales:
    keys, values = layer.k_scale_float or 1.0, layer.v_scale_float or 1.0
    return Scales(layer.scaling * keys, values, layer.logit_cap)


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
        where = KVWriteLoc.for_layer(forward_batch, layer, swa_loc=window_slots)
        pool.set_kv_buffer(layer, where, k, v, layer.k_scale, layer.v_scale)
