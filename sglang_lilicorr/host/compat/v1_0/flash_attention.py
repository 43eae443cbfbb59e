"""These are the calls into SGLang's FlashAttention backend, whose import needs a GPU library."""

from collections.abc import Callable
from functools import partial

from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor


def kernel(backend: stock.FlashAttentionBackend, layer: RadixAttention) -> Callable[..., Tensor]:
    """Return `flash_attn_with_kvcache`, bound to the FlashAttention version for this layer."""
    return partial(backend.flash_attn_with_kvcache, ver=backend._ver_for(layer))


def query_caster(
    backend: stock.FlashAttentionBackend, layer: RadixAttention
) -> Callable[..., tuple[Tensor, ...]]:
    """Return the backend's method that prepares a query for the KV cache's data type."""
    return partial(backend.prepare_paged_mha_query, ver=backend._ver_for(layer))
