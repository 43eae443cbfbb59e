"""This module tells what a target allows: how its drafter is split, and its kind of layers."""

from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs import hybrid_arch
from sglang.srt.configs.model_config import (
    AttentionArch,
    ModelConfig,
    is_deepseek_dsa,
    is_deepseek_v4,
    is_minimax_sparse,
)
from sglang.srt.layers.attention.qsa.config import is_qwen_qsa
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.interfaces import LayerKind

# These configuration classes have recurrent layers whose states our kernels can verify as a tree.
_KNOWN_STATES = {
    *("Qwen3NextConfig", "Qwen3_5TextConfig", "Qwen3_5MoeTextConfig"),
    *("NemotronHConfig", "NemotronHPuzzleConfig"),
    *("Lfm2Config", "Lfm2MoeConfig", "Lfm2VlConfig"),
    "KimiLinearConfig",
}


def attention_ranks(args: ServerArgs) -> int:
    """Count the ranks that share a batch. Under DP attention, each such group has a drafter."""
    return args.tp_size // (args.attn_dp_size or 1)


def token_alignment(args: ServerArgs) -> int:
    """Return the multiple to which SGLang pads a forward, so that ranks can divide its tokens."""
    is_divided = args.moe_a2a_backend != "none" or args.moe_dense_tp_size is not None
    return attention_ranks(args) if is_divided or (args.attn_dp_size or 1) > 1 else 1


def check_ranks(drafter: DrafterConfig, args: ServerArgs) -> None:
    """Refuse a parallel layout over which the drafter cannot be split."""
    heads = drafter.num_attention_heads
    kv_heads = drafter.num_key_value_heads
    ranks = attention_ranks(args)
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise LiLiCorrError(
            f"--tp-size {args.tp_size} cannot split the drafter's {heads} query heads and "
            f"{kv_heads} KV heads evenly. Use another --tp-size, or another drafter."
        )
    if ranks < args.tp_size and not args.enable_dp_lm_head:
        raise LiLiCorrError(
            "Under DP attention, each group's drafter needs a whole LM head. "
            "Add --enable-dp-lm-head."
        )


def layer_kind(server_args: ServerArgs) -> LayerKind:
    """Classify the target by the layers that limit how a draft is verified and committed."""
    target = model_config_of(server_args)
    is_latent = target.attention_arch != AttentionArch.MHA
    takes_no_mask = is_sparse(target) or (is_latent and _has_window(target))
    if hybrid_arch.mambaish_config(target) is not None:
        is_replayed = resolving_view(server_args).enable_linear_replayssm
        takes_a_tree = _has_known_states(target) and not (takes_no_mask or is_replayed)
        return LayerKind.RECURRENT if takes_a_tree else LayerKind.OTHER_RECURRENT
    if takes_no_mask:
        return LayerKind.SPARSE_ATTENTION
    if _has_window(target):
        return LayerKind.SLIDING_WINDOW
    return LayerKind.LATENT_ATTENTION if is_latent else LayerKind.FULL_ATTENTION


def _has_known_states(target: ModelConfig) -> bool:
    """This goes by the exact class name, since a subclass may add states of its own."""
    return type(hybrid_arch.mambaish_config(target)).__name__ in _KNOWN_STATES


def is_sparse(target: ModelConfig) -> bool:
    """Tell whether the target's attention reads only a selection of the keys."""
    tests = is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse, is_qwen_qsa
    return any(test(target.hf_config) for test in tests)


def _has_window(target: ModelConfig) -> bool:
    if target.is_hybrid_swa or target.attention_chunk_size is not None:
        return True
    # Many configurations state a window that they turn off.
    in_use = getattr(target.hf_text_config, "use_sliding_window", True)
    return bool(in_use) and (target.sliding_window_size or 0) > 0
