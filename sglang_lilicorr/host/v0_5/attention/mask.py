"""The one tree mask of a process, in the layout that its verifying backend reads."""

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_buffer

from sglang_lilicorr.drafting.layout import TreeMask
from sglang_lilicorr.errors import LiLiCorrError


def tree_mask(backend: AttentionBackend, width: int) -> TreeMask:
    """The first call, which is for the widest tree, allocates it."""
    if isinstance(backend, HybridAttnBackend):
        backend = backend._select_backend(ForwardMode.TARGET_VERIFY)
    # Many backends ignore a mask without a word, and so may a subclass of one that reads it.
    spans_prefix = vars(type(backend)).get("tree_mask_spans_prefix")
    if spans_prefix is None:
        raise LiLiCorrError(
            f"{type(backend).__name__} cannot verify a tree. Add --speculative-eagle-topk 1."
        )
    table = backend.req_to_token_pool.req_to_token
    cells = width * (table.numel() if spans_prefix else len(table) * width)
    name = f"lilicorr_tree_mask_{spans_prefix}"
    buffer = get_buffer(name, lambda: table.new_ones(cells, dtype=torch.uint8))
    return TreeMask(buffer, spans_prefix)
