"""These are the calls into SGLang's FlashAttention backend, whose import needs a GPU library."""

from collections.abc import Callable
from functools import partial

from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor


def kernel(backend: stock.FlashAttentionBackend, layer: RadixAttention) -> Callable[..., Tensor]:
    """Return `flash_attn_with_kvcache`, bound to the FlashAttention version for this layer."""
    return partial(stock.flash_attn_with_kvcache, ver=backend.fa_impl_ver)


def query_caster(
    backend: stock.FlashAttentionBackend, layer: RadixAttention
) -> Callable[..., tuple[Tensor, ...]]:
    """Return the backend's method that prepares a query for the KV cache's data type."""
    return backend.prepare_paged_mha_query
