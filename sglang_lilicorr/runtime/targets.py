"""What a target model allows: how the drafter is split, and whether it can take a tree."""

from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.runtime.cpu.activation import ATTENTION_BACKEND

_MASKED_BACKENDS = ("triton", "flashinfer", ATTENTION_BACKEND)


def check_shards(drafter: DrafterConfig, tp_size: int) -> None:
    heads, kv_heads = drafter.num_attention_heads, drafter.num_key_value_heads
    if heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
        raise LiLiCorrError(
            f"--tp-size {tp_size} cannot split the drafter's {heads} query heads and {kv_heads} KV "
            "heads evenly. Use another --tp-size, or another drafter."
        )


def why_no_tree(target: Any, backend: str | None) -> str | None:
    """The reason that this target needs a chain. `backend` is None until SGLang has chosen."""
    if mambaish_config(target) is not None:
        return "the target's recurrent (Mamba or gated-delta) layers keep one state a request"
    if _has_window(target):
        return "the target's sliding windows go by a node's index instead of its depth"
    if target.attention_arch != AttentionArch.MHA:
        return "trees are not implemented for the target's latent attention (MLA)"
    if backend is not None and backend not in _MASKED_BACKENDS:
        return f"the {backend} attention backend takes no tree mask (triton and flashinfer do)"
    return None


def _has_window(target: Any) -> bool:
    if target.is_hybrid_swa or target.attention_chunk_size is not None:
        return True
    # Many configurations state a window that they turn off.
    in_use = getattr(target.hf_text_config, "use_sliding_window", True)
    return bool(in_use) and (target.sliding_window_size or 0) > 0
