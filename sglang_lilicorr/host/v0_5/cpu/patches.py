"""Every patch that SGLang needs to run on a plain CPU. None is installed on any other platform."""

import logging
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
from sglang.srt.runtime_context import get_exec, get_flags, get_parallel
from sglang.srt.speculative import dflash_utils
from xgrammar import apply_token_bitmask_inplace

from sglang_lilicorr.cpu import slots
from sglang_lilicorr.host import patching
from sglang_lilicorr.host.patching import instead
from sglang_lilicorr.host.v0_5.cpu import dense_gguf
from sglang_lilicorr.host.v0_5.cpu.activation import ATTENTION_BACKEND
from sglang_lilicorr.host.v0_5.cpu.attention_backend import PortableAttnBackend
from sglang_lilicorr.kernels.hashing import murmur3
from sglang_lilicorr.kernels.launch import kernel

logger = logging.getLogger(__name__)

Original = Callable[..., Any]


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def _share_the_cores(*_args: Any, **_kwargs: Any) -> None:
    """Threads that outnumber the cores spin while they wait for each other."""
    if (ranks := get_parallel().tp_size * get_parallel().dp_size) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


def _warn_of_variance() -> None:
    logger.warning(
        "The portable CPU platform has no batch-invariant kernels. Seeds are honoured, but the "
        "last bits of a logit can depend on the batch."
    )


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


def _communicate_as_a_kernel(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Gloo's operators only start the work, and a recording would miss the wait."""
    return (kernel(original) if group.world_size > 1 else original)(group, *args, **kwargs)


def _capture_without_compiling(original: Original, *, model_runner: Any) -> Any:
    """On a CPU, SGLang reads the torch.compile flag where it reads the graph flags on a GPU."""
    wanted = get_exec().graph.cuda_graph_config.decode.backend != Backend.DISABLED
    with get_flags().capture.override(enable_torch_compile=wanted):
        return original(model_runner=model_runner)


def _build_without_compiling(original: Original, *args: Any, **kwargs: Any) -> None:
    """Past that gate, the flag must be off again."""
    with get_flags().capture.override(enable_torch_compile=False):
        original(*args, **kwargs)


def _run_uncompiled(original: Original, *args: Any) -> Any:
    """Inductor would need a C++ compiler."""
    with torch.compiler.set_stance("force_eager"):
        return original(*args)


_SRT = "sglang.srt."
_GRAPHS = _SRT + "model_executor.runner.decode_cuda_graph_runner."
HOOKS: patching.Hooks = {
    # These launch Triton or sgl_kernel.
    _SRT + "mem_cache.allocation.assign_req_to_token_pool_func": instead(slots.write_slots),
    _SRT + "mem_cache.allocation.get_last_loc": instead(get_last_loc_torch),
    _SRT + "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": _move_kv_in_torch,
    _SRT + "constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask": instead(
        lambda logits, vocab_mask: apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")
    ),
    _SRT + "layers.sampler.murmur_hash32": instead(murmur3),
    _SRT + "layers.sampler.multinomial_with_seed": _run_uncompiled,
    _SRT + "batch_invariant_ops.enable_batch_invariant_mode": instead(_warn_of_variance),
    _SRT + "distributed.bootstrap._bind_threads_if_cpu": instead(_nothing),
    _SRT + "distributed.bootstrap._init_cpu_threads_env": instead(_share_the_cores),
    _SRT + "model_loader.loader._get_quantization_config": dense_gguf.without_quantisation,
    _SRT + "model_loader.loader.GGUFModelLoader._get_weights_iterator": instead(dense_gguf.weights),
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
    **{
        f"{_SRT}distributed.parallel_state.GroupCoordinator.{name}": _communicate_as_a_kernel
        for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast")
    },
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
    choices.add_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    # With graphs on, SGLang would switch its own diffusion rules to FlashInfer.
    DllmAlgorithm.supported_attention_backends += (ATTENTION_BACKEND,)
    # Like Triton and FlashInfer, we verify a chain without a mask.
    dflash_utils._DFLASH_VERIFY_SKIP_CUSTOM_MASK_BACKENDS |= {PortableAttnBackend.__name__}
