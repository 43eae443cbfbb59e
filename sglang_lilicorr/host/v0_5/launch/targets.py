"""What a target model allows: how the drafter is split, and whether it can take a tree."""

from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, is_minimax_sparse
from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import KVCache, MHATokenToKVPool
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError


def check_shards(drafter: DrafterConfig, tp_size: int) -> None:
    heads, kv_heads = drafter.num_attention_heads, drafter.num_key_value_heads
    if heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
        raise LiLiCorrError(
            f"--tp-size {tp_size} cannot split the drafter's {heads} query heads and {kv_heads} KV "
            "heads evenly. Use another --tp-size, or another drafter."
        )


def why_no_tree(target: Any) -> str | None:
    """The reason that this target needs a chain."""
    if mambaish_config(target) is not None:
        return "the target's recurrent (Mamba or gated-delta) layers keep one state a request"
    if _has_window(target):
        return "the target's sliding windows go by a node's index instead of its depth"
    if target.attention_arch != AttentionArch.MHA:
        return "trees are not implemented for the target's latent attention (MLA)"
    if is_minimax_sparse(target.hf_config) or target.has_attention_sinks:
        return "trees are not implemented for the target's sparse attention or attention sinks"
    if envs.SGLANG_USE_HND_KVCACHE.get():
        return "SGLANG_USE_HND_KVCACHE scatters a token's KV over its page"
    return None


def kv_buffers(pool: KVCache) -> list[Tensor]:
    """Each [slots, heads, D]. A commit moves their rows."""
    if type(pool) is not MHATokenToKVPool or pool.use_hnd:
        raise LiLiCorrError(
            f"A tree cannot be committed in SGLang's {type(pool).__name__}. "
            "Add --speculative-eagle-topk 1."
        )
    return [*pool.k_buffer, *pool.v_buffer]


def _has_window(target: Any) -> bool:
    if target.is_hybrid_swa or target.attention_chunk_size is not None:
        return True
    # Many configurations state a window that they turn off.
    in_use = getattr(target.hf_text_config, "use_sliding_window", True)
    return bool(in_use) and (target.sliding_window_size or 0) > 0
