"""What we refuse, by name, rather than serve inexactly. Most of it holds for diffusion too."""

import math
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from sglang.srt.utils import is_cpu

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.runtime.compat import ALGORITHM

# Each launch argument with the values that we serve.
_OFF = (None, False)
_ONE = (None, 1)
_LAUNCH: dict[str, tuple[Any, ...]] = {
    "pp_size": _ONE,
    "attn_dp_size": _ONE,
    "attn_cp_size": _ONE,
    "dcp_size": _ONE,
    "moe_a2a_backend": (None, "none"),
    "moe_dense_tp_size": (None,),
    "enable_dp_attention": _OFF,
    "enable_prefill_cp": _OFF,
    "enable_layernorm_sp": _OFF,
    "enable_two_batch_overlap": _OFF,
    "enable_pdmux": _OFF,
    "use_ray": _OFF,
    "disaggregation_mode": ("null",),
    "enable_lora": _OFF,
    "lora_paths": (None, []),
    "enable_hierarchical_cache": _OFF,
    "enable_unified_cache_external_linker": _OFF,
    "enable_lmcache": _OFF,
    "enable_flexkv": _OFF,
    "enable_hisparse": _OFF,
    "enable_unified_memory": _OFF,
    "enable_kv_cache_sharding": _OFF,
    "enable_linear_replayssm_spec": _OFF,
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "enable_mixed_chunk": _OFF,
    "rl_on_policy_target": _OFF,
    "enable_watermark": _OFF,
    "enable_strict_thinking": _OFF,
    "enable_return_routed_experts": _OFF,
    "enable_return_indexer_topk": _OFF,
}
_SPECULATIVE: dict[str, tuple[Any, ...]] = {
    "dllm_algorithm": _OFF,
    "grammar_backend": (None, "xgrammar", "llguidance", "none"),  # Outlines cannot roll back.
    "enable_multi_layer_eagle": _OFF,
    "decrypted_draft_config_file": _OFF,
    "speculative_adaptive": _OFF,
    "speculative_accept_threshold_single": (1.0,),
    "speculative_accept_threshold_acc": (1.0,),
    "speculative_use_rejection_sampling": _OFF,
    "speculative_use_block_verification": _OFF,
    "speculative_dflash_block_size": (None,),
    "speculative_draft_window_size": (None,),
    "speculative_token_map": _OFF,
    "speculative_draft_load_format": (None, "auto", "safetensors"),
}

_REQUEST = ("return_hidden_states", "return_sampling_mask")


def refused_flags(args: Any, more: dict[str, tuple[Any, ...]]) -> list[str]:
    refused = [
        "--" + name.replace("_", "-") + ("" if value is True else f" {value}")
        for name, served in (_LAUNCH | more).items()
        if (value := getattr(args, name)) not in served
    ]
    if args.device not in ("cuda", "cpu"):
        refused.append(f"--device {args.device}")
    if get_platform().is_hip:  # It calls its device "cuda".
        refused.append("AMD GPUs (ROCm)")
    if is_cpu():
        refused.append("SGLANG_USE_CPU_ENGINE")
    return refused


def refused_options(req: Any) -> list[str]:
    return [name for name in _REQUEST if getattr(req, name)]


def why_invalid(req: Any) -> str | None:
    """Values that SGLang lets through, and that would stop the server."""
    vocabulary = range(req.vocab_size)
    if not all(token in vocabulary for token in req.logprob.token_ids_logprob or ()):
        return f"token_ids_logprob must hold token ids below {len(vocabulary)}."
    if not 0 <= req.logprob.top_logprobs_num < len(vocabulary):
        return f"top_logprobs_num must be from 0 to {len(vocabulary) - 1}."
    if not all(map(_is_bias, (req.sampling_params.logit_bias or {}).values())):
        return "Each logit_bias must be a number below 1e30."
    return None


def _is_bias(value: Any) -> bool:
    return isinstance(value, int | float) and -math.inf <= value < 1e30


def check_launch(args: Any) -> None:
    refused = refused_flags(args, _SPECULATIVE)
    # Without this mark, the draft's quantisation is only a copy of the target's flag.
    if args._speculative_draft_quantization_explicitly_set and (
        args.speculative_draft_model_quantization
    ):
        refused.append("--speculative-draft-model-quantization")
    if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
        refused.append("SGLANG_SIMULATE_ACC_LEN")
    if envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():  # It would leave no room to sample a tree.
        refused.append("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING=1")
    if refused:
        raise LiLiCorrError(
            f"{ALGORITHM} does not support {', '.join(refused)}. "
            "Remove that, or serve without --speculative-algorithm."
        )


def why_refused(req: Any) -> str | None:
    """The message for a request that we cannot serve exactly."""
    if names := refused_options(req):
        return (
            f"{ALGORITHM} does not support {', '.join(names)}. Leave that out of the request, or "
            "use a server without speculation."
        )
    return why_invalid(req) or _why_unloadable(req.custom_logit_processor)


def _why_unloadable(processor: str | None) -> str | None:
    """SGLang would load it later, and stop. It only gets here with its flag."""
    try:
        if processor is not None:
            CustomLogitProcessor.from_str(processor)
    except Exception as error:
        return (
            f"The server cannot load the custom_logit_processor ({error!r}). Send the `to_str()` "
            "of a class whose imports the server has."
        )
    return None
