"""The patches that put our subclasses in place of SGLang's backends, and the mask in its graphs."""

from collections.abc import Callable

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_spec, max_speculative_num_draft_tokens
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

from sglang_lilicorr.host.patching import Hooks
from sglang_lilicorr.host.v0_5.attention.mask import tree_mask


def _build_ours(
    original: Callable[..., AttentionBackend],
    *,
    model_runner: ModelRunner,
    backend_str: str,
    init_new_workspace: bool,
) -> AttentionBackend:
    """Each backend's module needs its own GPU library, so it is imported only when chosen."""
    is_tree = get_spec().speculative_eagle_topk > 1
    if backend_str == "flashinfer" and not model_runner.use_mla_backend:
        from sglang_lilicorr.host.v0_5.attention.flashinfer import SplitFlashInfer

        return SplitFlashInfer(model_runner, lag=max_speculative_num_draft_tokens())
    if backend_str in ("fa3", "fa4") and is_tree:
        from sglang_lilicorr.host.v0_5.attention.flash_attention import TreeFlashAttention

        return TreeFlashAttention(model_runner, version=int(backend_str[-1]))
    if backend_str == "triton" and is_tree:
        from sglang_lilicorr.host.v0_5.attention.triton import TreeTriton

        return TreeTriton(model_runner)
    return original(
        model_runner=model_runner, backend_str=backend_str, init_new_workspace=init_new_workspace
    )


def _capture_with_mask(
    original: Callable[..., DFlashVerifyInput], graphs: DecodeCudaGraphRunner, num_tokens: int
) -> DFlashVerifyInput:
    """SGLang captures DFlash graphs without a mask, and would verify our tree as a chain."""
    spec_info = original(graphs, num_tokens)
    spec_info.custom_mask = None
    if not graphs.model_runner.is_draft_worker and get_spec().speculative_eagle_topk > 1:
        spec_info.custom_mask = tree_mask(graphs.attn_backend, graphs.captured_req_width).buffer
        graphs.lilicorr_captured_mask = True
    return spec_info


_EXECUTOR = "sglang.srt.model_executor."
HOOKS: Hooks = {
    _EXECUTOR + "model_runner_components.attention_backend_setup."
    "_build_full_attention_backend_from_str": _build_ours,
    _EXECUTOR + "runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info": (
        _capture_with_mask
    ),
}
