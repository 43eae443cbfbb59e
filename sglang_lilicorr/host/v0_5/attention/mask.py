"""The one tree mask of a process, in the layout that its verifying backend reads."""

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_buffer, get_spec
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from torch import Tensor

from sglang_lilicorr.drafting.layout import TreeMask
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.patching import Original, patch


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


def mask_to_capture(graphs: DecodeCudaGraphRunner) -> Tensor | None:
    if graphs.model_runner.is_draft_worker or get_spec().speculative_eagle_topk == 1:
        return None
    graphs.lilicorr_captured_mask = True
    return tree_mask(graphs.attn_backend, graphs.captured_req_width).buffer


@patch(
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info",
    remove_when="An algorithm can supply the inputs that its graphs are captured with.",
)
def _capture_with_mask(
    original: Original, graphs: DecodeCudaGraphRunner, num_tokens: int
) -> DFlashVerifyInput:
    """SGLang captures DFlash graphs without a mask, and would verify our tree as a chain."""
    spec_info = original(graphs, num_tokens)
    spec_info.custom_mask = mask_to_capture(graphs)
    return spec_info
