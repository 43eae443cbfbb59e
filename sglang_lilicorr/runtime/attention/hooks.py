"""The patches that give SGLang's attention backends a tree."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.runtime.admission import spare_columns
from sglang_lilicorr.runtime.patching import Hooks

Original = Callable[..., Any]


def _capture_with_mask(original: Original, runner: Any, num_tokens: int) -> Any:
    """SGLang captures DFlash graphs without a mask, and would verify our tree as a chain."""
    spec_info = original(runner, num_tokens)
    if not runner.model_runner.is_draft_worker and get_spec().speculative_eagle_topk > 1:
        spec_info.custom_mask = runner.buffers.custom_mask
        runner.lilicorr_captured_mask = True
    return spec_info


def _widen_mask(original: Original, *, max_context_len: int, **kwargs: Any) -> Any:
    """Without exact lengths on the host, our mask is sized by the reserved slots."""
    return original(max_context_len=max_context_len + spare_columns(), **kwargs)


_SRT = "sglang.srt."
HOOKS: Hooks = {
    _SRT + "model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner.get_spec_info": (
        _capture_with_mask
    ),
    _SRT + "layers.attention.verify_mask.maybe_create_verify_mask": _widen_mask,
}
