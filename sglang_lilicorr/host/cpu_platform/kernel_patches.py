"""Torch in place of the kernels and the thread set-up that SGLang takes for granted."""

import logging
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from xgrammar import apply_token_bitmask_inplace

from sglang_lilicorr.cpu.slots import write_slots
from sglang_lilicorr.host.compat.versions import PORTABLE_BACKEND
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.hashing import murmur3

logger = logging.getLogger(__name__)

_IN_TORCH = "SGLang asks the platform for this kernel, or has a version in torch."
_THREADS = "SGLang's thread set-up is for its own CPU engine alone."


@patch("mem_cache.allocation.assign_req_to_token_pool_func", remove_when=_IN_TORCH)
def _write_slots(_original: Original, *args: Any, **kwargs: Any) -> None:
    """It launches Triton on any device."""
    write_slots(*args, **kwargs)


@patch("mem_cache.allocation.get_last_loc", remove_when=_IN_TORCH)
def _last_slots(_original: Original, *args: object, **kwargs: object) -> Tensor:
    """It launches Triton for any backend that it does not know."""
    return get_last_loc_torch(*args, **kwargs)


@patch("mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup", remove_when=_IN_TORCH)
def _move_kv_in_torch(_original: Original, pool: MHATokenToKVPool) -> None:
    """It warms up a Triton kernel, even where the torch version is chosen."""
    pool.use_native_move_kv_cache = True


@patch(
    "constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask", remove_when=_IN_TORCH
)
def _mask_logits(_original: Original, logits: Tensor, vocab_mask: Tensor) -> None:
    """It has no branch for a plain CPU."""
    apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")


@patch("layers.rotary_embedding.factory.get_rope_cpu", remove_when=_IN_TORCH)
def _take_any_rope(_original: Original, *args: object) -> object:
    """For latent attention on a CPU, SGLang knows only YaRN. The last argument is the device."""
    return get_rope(*args[:-1])


@patch("layers.sampler.murmur_hash32", remove_when=_IN_TORCH)
def _hash(_original: Original, *args: Tensor) -> Tensor:
    """The hash of a seed is a Triton kernel."""
    return murmur3(*args)


@patch("layers.sampler.multinomial_with_seed", remove_when="It uses the platform's compiler.")
def _run_uncompiled(original: Original, *args: object) -> Tensor:
    """Inductor would need a C++ compiler."""
    with torch.compiler.set_stance("force_eager"):
        return original(*args)


@patch("batch_invariant_ops.enable_batch_invariant_mode", remove_when=_IN_TORCH)
def _warn_of_variance(_original: Original) -> None:
    """The batch-invariant kernels are Triton's."""
    logger.warning(
        "The portable CPU platform has no batch-invariant kernels. Seeds are honoured, but the "
        "last bits of a logit can depend on the batch."
    )


@patch("distributed.bootstrap._bind_threads_if_cpu", remove_when=_THREADS)
def _bind_no_threads(_original: Original, *_args: object, **_kwargs: object) -> None:
    """It binds threads to NUMA nodes, as SGLang's own CPU engine needs."""


@patch("distributed.bootstrap._init_cpu_threads_env", remove_when=_THREADS)
def _share_the_cores(_original: Original, *_args: object, **_kwargs: object) -> None:
    """It needs sgl_kernel. And threads that outnumber the cores spin while they wait."""
    if (ranks := get_parallel().tp_size * get_parallel().dp_size) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


@patch(
    "model_executor.model_runner.ModelRunner._extend_forward_kwargs",
    remove_when="SGLang casts to the model's dtype.",
)
def _keep_embedding_dtype(
    original: Original, runner: ModelRunner, forward_batch: ForwardBatch, *args: object
) -> dict[str, object]:
    """SGLang casts `input_embeds` to bfloat16, whatever the model's dtype."""
    kwargs = original(runner, forward_batch, *args)
    if forward_batch.input_embeds is not None and forward_batch.replace_embeds is None:
        kwargs["input_embeds"] = forward_batch.input_embeds.to(runner.dtype)
    return kwargs


@patch(
    "dllm.algorithm.base.DllmAlgorithm.supported_attention_backends",
    remove_when="A backend can declare that it serves diffusion models.",
)
def _serve_stocks_rules(backends: tuple[str, ...]) -> tuple[str, ...]:
    """With graphs on, SGLang would switch its own diffusion rules to FlashInfer."""
    return *backends, PORTABLE_BACKEND


@patch(
    "speculative.dflash_utils._DFLASH_VERIFY_SKIP_CUSTOM_MASK_BACKENDS",
    remove_when="A backend can declare that it verifies a chain without a mask.",
)
def _verify_stocks_chain(classes: frozenset[str]) -> frozenset[str]:
    """Stock DFLASH would build a mask for a backend that it does not know."""
    return classes | {"PortableAttnBackend"}
