"""Replaces the GPU kernels and the thread set-up that SGLang would use on any CPU server."""

import logging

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
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.selection import PORTABLE_BACKEND
from sglang_lilicorr.kernels.hashing import murmur3

logger = logging.getLogger(__name__)

_IN_TORCH = "SGLang asks the platform for this kernel, or has a version in torch."
_THREADS = "SGLang's thread set-up is for its own CPU engine alone."


@patch("mem_cache.allocation.assign_req_to_token_pool_func", remove_when=_IN_TORCH)
def _write_slots(
    _original: Original,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    batch_size: int,
) -> None:
    """SGLang writes a request's slots to its table with a kernel that an ordinary CPU lacks."""
    write_slots(req_pool_indices, req_to_token, start_offset, end_offset, out_cache_loc, batch_size)


@patch("mem_cache.allocation.get_last_loc", remove_when=_IN_TORCH)
def _last_slots(_original: Original, *args: object, **kwargs: object) -> Tensor:
    """For a backend that it does not know, SGLang finds a request's last KV slot with Triton."""
    return get_last_loc_torch(*args, **kwargs)


@patch("mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup", remove_when=_IN_TORCH)
def _move_kv_in_torch(_original: Original, pool: MHATokenToKVPool) -> None:
    """SGLang warms up its Triton kernel for moving KV, even if the torch version is chosen."""
    pool.use_native_move_kv_cache = True


@patch(
    "constrained.xgrammar_backend.XGrammarGrammarBackend.apply_vocab_mask", remove_when=_IN_TORCH
)
def _mask_logits(_original: Original, logits: Tensor, vocab_mask: Tensor) -> None:
    """SGLang's code that applies a grammar's mask has no branch for an ordinary CPU."""
    apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")


@patch("layers.rotary_embedding.factory.get_rope_cpu", remove_when=_IN_TORCH)
def _take_any_rope(_original: Original, *args: object) -> object:
    """For latent attention on a CPU, SGLang supports no kind of RoPE but YaRN."""
    *rope_args, _device = args
    return get_rope(*rope_args)


@patch("layers.sampler.murmur_hash32", remove_when=_IN_TORCH)
def _hash(_original: Original, *args: Tensor) -> Tensor:
    """SGLang hashes a request's sampling seed with a Triton kernel."""
    return murmur3(*args)


@patch(
    "layers.sampler.multinomial_with_seed",
    remove_when="SGLang's seeded sampler uses the platform's compile backend.",
)
def _run_uncompiled(original: Original, *args: object) -> Tensor:
    """SGLang compiles its seeded sampler with Inductor, which needs a C++ compiler."""
    with torch.compiler.set_stance("force_eager"):
        return original(*args)


@patch("batch_invariant_ops.enable_batch_invariant_mode", remove_when=_IN_TORCH)
def _warn_of_variance(_original: Original) -> None:
    """SGLang's batch-invariant kernels are written in Triton, so we warn and go without them."""
    logger.warning(
        "The portable CPU platform has no batch-invariant kernels. Seeds are honoured, but the "
        "last bits of a logit can depend on the batch."
    )


@patch("distributed.bootstrap._bind_threads_if_cpu", remove_when=_THREADS)
def _bind_no_threads(_original: Original, *_args: object, **_kwargs: object) -> None:
    """SGLang binds threads to NUMA nodes, which only its own CPU engine needs."""


@patch("distributed.bootstrap._init_cpu_threads_env", remove_when=_THREADS)
def _share_the_cores(_original: Original, *_args: object, **_kwargs: object) -> None:
    """SGLang's thread set-up needs sgl_kernel.

    We divide the cores among the ranks instead, since surplus threads spin while they wait.
    """
    if (ranks := get_parallel().tp_size * get_parallel().dp_size) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


@patch(
    "model_executor.model_runner.ModelRunner._extend_forward_kwargs",
    remove_when="SGLang casts `input_embeds` to the model's dtype.",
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
    """With graphs on, SGLang would move its own diffusion algorithms to FlashInfer."""
    return *backends, PORTABLE_BACKEND


@patch(
    "speculative.dflash_utils._DFLASH_VERIFY_SKIP_CUSTOM_MASK_BACKENDS",
    remove_when="A backend can declare that it verifies a chain without a mask.",
)
def _verify_stocks_chain(classes: frozenset[str]) -> frozenset[str]:
    """Stock DFLASH would build a verify mask for any backend that it does not know."""
    return classes | {"PortableAttnBackend"}
