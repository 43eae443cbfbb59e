"""The calls into SGLang's FlashAttention backend, whose import needs a GPU library."""

from collections.abc import Callable
from functools import partial

from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor


def kernel(backend: stock.FlashAttentionBackend, layer: RadixAttention) -> Callable[..., Tensor]:
    return partial(backend.flash_attn_with_kvcache, ver=backend._ver_for(layer))


def cast_query(
    backend: stock.FlashAttentionBackend, q: Tensor, layer: RadixAttention, requests: int
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """For a KV cache in 8 bits, with the kernel's arguments that then undo its scales."""
    q, _, _, keys, values = backend.prepare_paged_mha_query(
        *(q, None, None, layer),
        logical_batch_size=requests,
        kv_head_num=layer.tp_k_head_num,
        is_prefill=True,
        ver=backend._ver_for(layer),
    )
    return q, {"k_descale": keys, "v_descale": values}
