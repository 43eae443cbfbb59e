"""The calls into SGLang's FlashAttention backend, whose import needs a GPU library."""

from collections.abc import Callable
from functools import partial

from sglang.srt.layers.attention import flashattention_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor


def kernel(backend: stock.FlashAttentionBackend, layer: RadixAttention) -> Callable[..., Tensor]:
    return partial(stock.flash_attn_with_kvcache, ver=backend.fa_impl_ver)


def query_caster(
    backend: stock.FlashAttentionBackend, layer: RadixAttention
) -> Callable[..., tuple[Tensor, ...]]:
    return backend.prepare_paged_mha_query
