"""Every patch that SGLang needs to run on a plain CPU. None is installed on any other platform."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.arg_groups import choices
from sglang.srt.dllm.algorithm.base import DllmAlgorithm
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_exec, get_flags
from sglang.srt.speculative import dflash_utils

from sglang_lilicorr.kernels.launch import kernel
from sglang_lilicorr.runtime import patching
from sglang_lilicorr.runtime.cpu import memory
from sglang_lilicorr.runtime.cpu.activation import ATTENTION_BACKEND
from sglang_lilicorr.runtime.cpu.attention_backend import PortableAttnBackend
from sglang_lilicorr.runtime.patching import instead

Original = Callable[..., Any]


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def _move_kv_in_torch(_original: Original, pool: Any) -> None:
    pool.use_native_move_kv_cache = True


def _keep_embedding_dtype(original: Original, runner: Any, forward_batch: Any, *args: Any) -> Any:
    """SGLang casts `input_embeds` to bfloat16, whatever the model's dtype."""
    kwargs = original(runner, forward_batch, *args)
    if forward_batch.input_embeds is not None and forward_batch.replace_embeds is None:
        kwargs["input_embeds"] = forward_batch.input_embeds.to(runner.dtype)
    return kwargs


def _run_experts_as_a_kernel(original: Original, layer: Any, x: Any, topk: Any, config: Any) -> Any:
    """SGLang's torch version counts each expert's tokens on the host, which no graph may do."""

    @kernel
    def run_experts(x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor) -> Any:
        return original(layer, x, (weights, experts, None), config)

    return run_experts(x, topk.topk_weights, topk.topk_ids)


def _capture_without_compiling(original: Original, *, model_runner: Any) -> Any:
    """On a CPU, SGLang reads the torch.compile flag where it reads the graph flags on a GPU."""
    wanted = get_exec().graph.cuda_graph_config.decode.backend != Backend.DISABLED
    with get_flags().capture.override(enable_torch_compile=wanted):
        return original(model_runner=model_runner)


def _build_without_compiling(original: Original, *args: Any, **kwargs: Any) -> None:
    """Past that gate, the flag must be off again."""
    with get_flags().capture.override(enable_torch_compile=False):
        original(*args, **kwargs)


_SRT = "sglang.srt."
_GRAPHS = _SRT + "model_executor.runner.decode_cuda_graph_runner."
HOOKS: patching.Hooks = {
    # These launch Triton or sgl_kernel.
    _SRT + "mem_cache.allocation.assign_req_to_token_pool_func": instead(memory.write_slots),
    _SRT + "mem_cache.allocation.get_last_loc": instead(get_last_loc_torch),
    _SRT + "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": _move_kv_in_torch,
    _SRT + "mem_cache.memory_pool.move_kv_cache_native": instead(memory.move_kv),
    _SRT + "distributed.bootstrap._init_cpu_threads_env": instead(_nothing),
    _SRT + "model_executor.model_runner.ModelRunner._extend_forward_kwargs": _keep_embedding_dtype,
    # SGLang's graph runner, over our replay backend.
    _SRT + "model_executor.model_runner_components.cuda_graph_setup.capture_decode_graph": (
        _capture_without_compiling
    ),
    _SRT + "layers.moe.fused_moe_native.moe_forward_native": _run_experts_as_a_kernel,
    _GRAPHS + "DecodeCudaGraphRunner.__init__": _build_without_compiling,
    _SRT + "model_executor.forward_batch_info.ForwardMode.is_cpu_graph": instead(
        lambda mode: mode.is_cuda_graph()
    ),
    # A CPU has no streams.
    _GRAPHS + "graph_capture": instead(lambda stream: nullcontext(SimpleNamespace(stream=None))),
    _GRAPHS + "get_or_create_global_graph_capture_stream": instead(_nothing),
    _GRAPHS + "DecodeCudaGraphRunner._record_in_graph_metadata_prep_done": instead(_nothing),
}


def install() -> None:
    patching.install(HOOKS)
    torch.Tensor.record_stream = _nothing  # type: ignore[method-assign]
    register_attention_backend(ATTENTION_BACKEND)(PortableAttnBackend)
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_draft_attention_backend_choices([ATTENTION_BACKEND])
    # With graphs on, SGLang would switch its own diffusion rules to FlashInfer.
    DllmAlgorithm.supported_attention_backends += (ATTENTION_BACKEND,)
    # Like Triton and FlashInfer, we verify a chain without a mask.
    dflash_utils._DFLASH_VERIFY_SKIP_CUSTOM_MASK_BACKENDS |= {PortableAttnBackend.__name__}
