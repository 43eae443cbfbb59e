"""Sets the CPU platform's launch defaults, and refuses the flags that it cannot honour.

The defaults are the same for every decoding algorithm, so that algorithms can be compared.
"""

import os
from collections.abc import Callable
from functools import partial

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import _HOOKS, register_resolution_hook
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.launch.gguf_target import declare_rope
from sglang_lilicorr.host.selection import ALGORITHM, PORTABLE_BACKEND
from sglang_lilicorr.kernels.hardware import has_fast_bfloat16

_RESOLUTION_STEP = "handle_missing_default_values"
_DEFAULT_KV_TOKENS = 32768
_GRAPH_MAX_REQUESTS = 48
EVERY_SIZE_UP_TO = 8
"""A padded request costs a CPU as much as a real one, so small batches have a graph each."""
_GRAPH_SIZE_STEP = 4
SPIN_COUNT = 3000
"""How long an idle OpenMP thread spins before it sleeps: about a tenth of a millisecond.

By default it spins a hundred times as long, and may hold the core that a busy thread needs.
"""


def register() -> None:
    register_resolution_hook(_RESOLUTION_STEP)(_apply_defaults)
    register_resolution_hook("handle_model_specific_adjustments")(_admit_gpt_oss)


def is_registered() -> bool:
    return _apply_defaults in _HOOKS.get(_RESOLUTION_STEP, ())


def _apply_defaults(server_args: ServerArgs, previous: Callable[[ServerArgs], None]) -> None:
    previous(server_args)
    args = resolving_view(server_args)
    _check_flags(args)
    check_kernels(args)
    declare_rope(server_args)
    declare_resolution(server_args, "portable CPU platform", **changed_defaults(args))
    if args.dtype in ("float32", "float") and not envs.SGLANG_MAMBA_CONV_DTYPE.is_set():
        # SGLang would round the inputs of a recurrent layer's convolution to 16 bits.
        envs.SGLANG_MAMBA_CONV_DTYPE.set("float32")
    if "OMP_WAIT_POLICY" not in os.environ:
        # The scheduler's process inherits this, and its OpenMP runtime reads it at start.
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def _admit_gpt_oss(server_args: ServerArgs, previous: Callable[[ServerArgs], None]) -> None:
    """Get GPT-OSS through SGLang's adjustments for that model.

    They accept only certain attention backends, so we name Triton's while they run. They would
    also lay the experts out for a GPU kernel, which choosing the Triton MoE runner prevents.
    """
    declare = partial(declare_resolution, server_args, "portable CPU platform")
    backend = resolving_view(server_args).attention_backend
    is_gpt_oss = model_config_of(server_args).hf_config.model_type == "gpt_oss"
    if is_gpt_oss:
        declare(attention_backend="triton", moe_runner_backend="triton")
    previous(server_args)
    if is_gpt_oss:
        declare(attention_backend=backend)


def changed_defaults(args: ServerArgs) -> dict[str, object]:
    """Return the server arguments that this platform sets, by field name."""
    fields: dict[str, object] = {
        "sleep_on_idle": True,  # An idle scheduler would otherwise spin on a core.
        "disable_prefill_cuda_graph": True,  # Prefill graphs need CUDA's streams.
    }
    if args.attention_backend is None:
        fields["attention_backend"] = PORTABLE_BACKEND
    if args.dtype == "auto" and not has_fast_bfloat16():
        fields["dtype"] = "float32"
    # SGLang would otherwise fill nearly all of the machine's memory with KV cache.
    if args.max_total_tokens is None and args.mem_fraction_static is None:
        fields["max_total_tokens"] = max(_DEFAULT_KV_TOKENS, args.context_length or 0)
    if args.cuda_graph_bs_decode is None:
        largest = args.cuda_graph_max_bs_decode or _GRAPH_MAX_REQUESTS
        fields["cuda_graph_bs_decode"] = [
            size
            for size in range(1, largest + 1)
            if size <= EVERY_SIZE_UP_TO or size % _GRAPH_SIZE_STEP == 0 or size == largest
        ]
    return fields


def check_kernels(args: ServerArgs) -> None:
    """Refuse the features whose kernels SGLang has only for a GPU."""
    features = {
        "LoRA (--enable-lora)": args.enable_lora or args.lora_paths,
        "--enable-hierarchical-cache": args.enable_hierarchical_cache,
        "DP attention": (args.attn_dp_size or 1) > 1,
        "--moe-a2a-backend": args.moe_a2a_backend != "none",
        "--speculative-draft-model-quantization": (
            args._speculative_draft_quantization_explicitly_set
            and args.speculative_draft_model_quantization
        ),
    }
    if names := [name for name, is_on in features.items() if is_on]:
        raise LiLiCorrError(
            f"SGLang has the kernels for {' and '.join(names)} only on a GPU. Leave that out on "
            "the portable CPU platform."
        )


def _check_flags(args: ServerArgs) -> None:
    if args.device != "cpu":
        raise LiLiCorrError(
            f"--device {args.device} was asked for, but torch finds no accelerator here. "
            "Check the driver, or leave the flag out to run on the CPU."
        )
    if (args.speculative_algorithm or ALGORITHM).upper() not in (ALGORITHM, "DFLASH"):
        raise LiLiCorrError(
            f"--speculative-algorithm {args.speculative_algorithm} does not run on the portable "
            f"CPU platform. Use {ALGORITHM} or DFLASH."
        )
    has_thresholds = (
        args.speculative_accept_threshold_single != 1 or args.speculative_accept_threshold_acc != 1
    )
    if (args.speculative_algorithm or "").upper() == "DFLASH" and has_thresholds:
        raise LiLiCorrError(
            "DFLASH's accept thresholds need a GPU's kernel. On the portable CPU platform, leave "
            "out --speculative-accept-threshold-single and --speculative-accept-threshold-acc."
        )
    if args.enable_torch_compile:
        raise LiLiCorrError(
            "--enable-torch-compile does not run on the portable CPU platform. Leave it out."
        )
    if args.kv_cache_dtype != "auto":
        raise LiLiCorrError(
            f"--kv-cache-dtype {args.kv_cache_dtype} does not run on the portable CPU platform, "
            "which keeps the cache in the model's dtype. Leave it out."
        )
