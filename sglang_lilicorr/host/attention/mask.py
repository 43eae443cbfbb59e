"""The tree mask of a process, at one address for each layout that a layer reads."""

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_buffer
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.launch.config import process_config
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.tree.layout import TreeMask


def spans_prefix(backend: AttentionBackend) -> bool:
    """The layout that a backend reads. Many ignore a mask without a word, and so may a subclass."""
    if isinstance(backend, HybridLinearAttnBackend):
        backend = backend.full_attn_backend
    if isinstance(backend, HybridAttnBackend):
        backend = backend._select_backend(ForwardMode.TARGET_VERIFY)
    layout = vars(type(backend)).get("tree_mask_spans_prefix")
    if layout is None:
        raise LiLiCorrError(
            f"{type(backend).__name__} cannot verify a tree. Add --speculative-eagle-topk 1."
        )
    return bool(layout)


def tree_mask(pool: ReqToTokenPool, spans_prefix: bool) -> TreeMask:
    table, width = pool.req_to_token, process_config().shape.width
    cells = width * (table.numel() if spans_prefix else len(table) * width)
    name = f"lilicorr_tree_mask_{spans_prefix}"
    buffer = get_buffer(name, lambda: table.new_ones(cells, dtype=torch.uint8))
    return TreeMask(buffer, spans_prefix)


def ancestors(pool: ReqToTokenPool, requests: int, width: int) -> Tensor:
    """[N, Q, Q], for the layers that our own kernels verify, whatever the backend reads."""
    return tree_mask(pool, False).buffer[: requests * width * width].view(requests, width, width)


def mask_to_capture(graphs: DecodeCudaGraphRunner) -> Tensor | None:
    if graphs.model_runner.is_draft_worker or not process_config().shape.is_tree:
        return None
    graphs.lilicorr_captured_mask = True
    return tree_mask(
        graphs.model_runner.req_to_token_pool, spans_prefix(graphs.attn_backend)
    ).buffer


@patch(
    "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info",
    remove_when="An algorithm can supply the inputs that its graphs are captured with.",
)
def _capture_with_mask(
    original: Original, graphs: DecodeCudaGraphRunner, *args: object, **kwargs: object
) -> DFlashVerifyInput:
    """SGLang captures DFlash graphs without a mask, and would verify our tree as a chain."""
    spec_info = original(graphs, *args, **kwargs)
    spec_info.custom_mask = mask_to_capture(graphs)
    return spec_info
