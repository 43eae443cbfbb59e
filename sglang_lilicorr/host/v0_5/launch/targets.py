"""What a target model allows: how the drafter is split, and what its layers make of a draft."""

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig, is_minimax_sparse

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.api import LayerKind


def check_shards(drafter: DrafterConfig, tp_size: int) -> None:
    heads, kv_heads = drafter.num_attention_heads, drafter.num_key_value_heads
    if heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
        raise LiLiCorrError(
            f"--tp-size {tp_size} cannot split the drafter's {heads} query heads and {kv_heads} KV "
            "heads evenly. Use another --tp-size, or another drafter."
        )


def layer_kind(target: ModelConfig) -> LayerKind:
    if mambaish_config(target) is not None:
        return LayerKind.RECURRENT
    if _has_window(target):
        return LayerKind.SLIDING_WINDOW
    if target.attention_arch != AttentionArch.MHA:
        return LayerKind.LATENT_ATTENTION
    if is_minimax_sparse(target.hf_config) or target.has_attention_sinks:
        return LayerKind.SPARSE_ATTENTION
    return LayerKind.FULL_ATTENTION


def _has_window(target: ModelConfig) -> bool:
    if target.is_hybrid_swa or target.attention_chunk_size is not None:
        return True
    # Many configurations state a window that they turn off.
    in_use = getattr(target.hf_text_config, "use_sliding_window", True)
    return bool(in_use) and (target.sliding_window_size or 0) > 0
