"""Holds the process's tree masks, whose addresses stay fixed so that graphs can read them.

There are two layouts, with one buffer each. In one, a node's row spans the request's prefix and
then the tree. In the other it covers only the tree, which makes the mask [N, Q, Q].
"""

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
    """Whether `backend` reads the layout that spans the prefix. Fail if it reads neither.

    Many backends silently ignore a mask, and so might a subclass of one that reads it. The layout
    must therefore be declared by the backend's exact class.
    """
    if isinstance(backend, HybridLinearAttnBackend):
        backend = backend.full_attn_backend
    if isinstance(backend, HybridAttnBackend):
        backend = backend._select_backend(ForwardMode.TARGET_VERIFY)
    layout = vars(type(backend)).get("tree_mask_spans_prefix")
    if layout is None:
        raise LiLiCorrError(
            f"{type(backend).__name__} cannot verify a tree. "
            "Add --speculative-eagle-topk 1 to verify a chain instead."
        )
    return bool(layout)


def tree_mask(pool: ReqToTokenPool, spans_prefix: bool) -> TreeMask:
    """Return the mask of this layout. The first call allocates it for the largest batch."""
    table = pool.req_to_token
    width = process_config().shape.width
    cells = width * (table.numel() if spans_prefix else len(table) * width)
    name = f"lilicorr_tree_mask_{spans_prefix}"
    buffer = get_buffer(name, lambda: table.new_ones(cells, dtype=torch.uint8))
    return TreeMask(buffer, spans_prefix)


def ancestors(pool: ReqToTokenPool, requests: int, width: int) -> Tensor:
    """Return the [N, Q, Q] mask that our kernels read, whichever layout the backend reads."""
    buffer = tree_mask(pool, spans_prefix=False).buffer
    return buffer[: requests * width * width].view(requests, width, width)


def mask_to_capture(graphs: DecodeCudaGraphRunner) -> Tensor | None:
    """Return the mask that these graphs must read, or None for the drafter and for a chain."""
    runner = graphs.model_runner
    if runner.is_draft_worker or not process_config().shape.is_tree:
        return None
    graphs.lilicorr_captured_mask = True  # `TargetRunner.capture` checks for this mark.
    return tree_mask(runner.req_to_token_pool, spans_prefix(graphs.attn_backend)).buffer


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
