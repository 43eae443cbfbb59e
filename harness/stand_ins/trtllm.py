"""TensorRT-LLM's two attention kernels, as FlashInfer documents them for Blackwell.

Neither takes a mask, and here neither takes a verify: a tree must never reach them.
"""

import importlib
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import torch

from harness.stand_ins import flashinfer
from harness.stand_ins.attention import attend
from sglang_lilicorr.kernels.launch import kernel


@kernel
def trtllm_context(
    query,
    kv_cache,
    block_tables,
    seq_lens,
    cum_seq_lens_q,
    bmm1_scale,
    window_left,
    sinks=None,
    out=None,
    **_,
):
    """The caches are [pages, heads, page size, D]."""
    out = torch.empty_like(query) if out is None else out
    for pages, length, span in zip(
        block_tables, seq_lens.tolist(), pairwise(cum_seq_lens_q.tolist()), strict=True
    ):
        pages = pages[: -(-length // kv_cache[0].shape[2])]
        k, v = (cache[pages].transpose(1, 2).flatten(0, 1)[:length] for cache in kv_cache)
        own = slice(*span)
        out[own], log_mass = attend(query[own], k, v, bmm1_scale, 0.0, True, (window_left, -1))
        if sinks is not None:
            out[own] *= (log_mass - sinks).sigmoid().unsqueeze(2)
    return out


@kernel
def trtllm_decode(query, seq_lens, **others):
    assert len(query) == len(seq_lens)
    offsets = torch.arange(len(query) + 1)
    return trtllm_context(query, seq_lens=seq_lens, cum_seq_lens_q=offsets, **others)


@cache
def install():
    from sglang.srt.arg_groups import attention_hook

    flashinfer.install()
    backend = importlib.import_module("sglang.srt.layers.attention.trtllm_mha_backend")
    backend = importlib.reload(backend)
    backend.flashinfer = SimpleNamespace(
        prefill=SimpleNamespace(trtllm_batch_context_with_kv_cache=trtllm_context),
        decode=SimpleNamespace(trtllm_batch_decode_with_kv_cache=trtllm_decode),
    )
    backend.make_persistent_multi_ctas_kv_counter_buffer = lambda *args, **kwargs: None
    attention_hook.get_platform = lambda: SimpleNamespace(
        is_sm90=False, is_sm100=True, is_sm120=False, is_xpu=False
    )
