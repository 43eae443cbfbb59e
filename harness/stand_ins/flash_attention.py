"""FlashAttention 3's kernels, from the documentation in `sgl_kernel.flash_attn`."""

import importlib
import inspect
import sys
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import torch

from harness.servers.versions import BEFORE_1_0
from harness.stand_ins import triton
from harness.stand_ins.attention import attend
from sglang_lilicorr.kernels.launch import kernel


@kernel
def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    page_table,
    cache_seqlens,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    k_descale=None,
    v_descale=None,
    return_softmax_lse=False,
    out=None,
    qv=None,
    sinks=None,
    # These only tune it, or count new keys, of which SGLang passes none.
    num_splits=0,
    scheduler_metadata=None,
    ver=3,
    cu_seqlens_k_new=None,
):
    assert {part.dtype for part in (page_table, cache_seqlens, cu_seqlens_q)} == {torch.int32}
    assert len(page_table) == len(cache_seqlens) == len(cu_seqlens_q) - 1
    assert q.dtype == k_cache.dtype and int(cu_seqlens_q[-1]) == len(q)
    assert k_descale is None or k_descale.shape == (len(page_table), k_cache.shape[2])
    page, parts = k_cache.shape[1], []
    for row, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        length = int(cache_seqlens[row])
        assert end - start <= max_seqlen_q and length <= page * page_table.shape[1]
        pages = page_table[row, : -(-length // page)]
        k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (k_cache, v_cache))
        if k_descale is not None:
            k, v = k * k_descale[row, :, None], v * v_descale[row, :, None]
        own = q[start:end]
        if qv is not None:  # Its product with the values is added to the scores.
            own, k = torch.cat([own, qv[start:end]], 2), torch.cat([k, v], 2)
        parts.append(attend(own, k, v, softmax_scale, softcap, causal, window_size))
    return _joined(parts, q, sinks, out, return_softmax_lse)


@kernel
def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal=False,
    return_softmax_lse=False,
    out=None,
    ver=3,
):
    spans = (pairwise(one.tolist()) for one in (cu_seqlens_q, cu_seqlens_k))
    parts = [
        attend(q[slice(*own)], k[slice(*keys)], v[slice(*keys)], softmax_scale, 0.0, causal)
        for own, keys in zip(*spans, strict=True)
    ]
    return _joined(parts, q, None, out, return_softmax_lse)


def _joined(parts, q, sinks, out, return_softmax_lse):
    output, log_mass = map(torch.cat, zip(*parts, strict=True))
    if sinks is not None:
        total = log_mass.logaddexp(sinks.float())
        output, log_mass = output * (log_mass - total).exp().unsqueeze(2), total
    output = output.to(q.dtype if q.dtype.itemsize > 1 else torch.bfloat16).contiguous()
    output = output if out is None else out.copy_(output)
    return (output, log_mass.T.contiguous()) if return_softmax_lse else output


def import_backend():
    """SGLang's module, whose import needs a GPU library."""
    sys.modules["sgl_kernel"] = SimpleNamespace(merge_state_v2=None)
    try:
        return importlib.import_module("sglang.srt.layers.attention.flashattention_backend")
    finally:
        del sys.modules["sgl_kernel"]


@cache
def install():
    from sglang.kernels.ops.attention import flash_attention_v3
    from sglang.kernels.ops.kvcache import mla_buffer
    from sglang.srt.layers.attention import attention_registry

    triton.install()
    mla_buffer.set_mla_kv_buffer_naive = kernel(mla_buffer.set_mla_kv_buffer_naive)  # One on a GPU.
    sys.modules["sgl_kernel.flash_attn"] = sys.modules["sgl_fa3"] = SimpleNamespace(
        flash_attn_varlen_func=None,
        flash_attn_with_kvcache=None,
        get_scheduler_metadata=lambda **_: torch.zeros(1, dtype=torch.int32),
    )
    flashattention_backend = import_backend()
    caller = flashattention_backend if BEFORE_1_0 else flash_attention_v3
    bind = inspect.signature(caller.flash_attn_with_kvcache).bind
    caller.flash_attn_with_kvcache = lambda *args, **kwargs: flash_attn_with_kvcache(
        **bind(*args, **kwargs).arguments
    )
    caller.flash_attn_varlen_func = flash_attn_varlen_func
    for module in (attention_registry, flashattention_backend):
        module.get_device_capability = lambda *_: (9, 0)
