"""A DrafterConfig as the public config.json, spelled so that stock SGLang reads it alike."""

from dataclasses import asdict
from typing import Any

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.parse import DFLASH_ARCHITECTURE, LILICORR_ARCHITECTURE

_SAME_NAME = (
    "block_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
    "attention_bias",
)
_WHERE_SET = (
    "num_target_layers",
    "rope_scaling",
    "sliding_window",
    "has_embed_tokens",
    "has_own_lm_head",
)


def public_config(config: DrafterConfig) -> dict[str, Any]:
    """The inverse of `parse_config`."""
    dflash: dict[str, Any] = {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": list(config.target_layer_ids),
    }
    if config.attention_sinks:
        dflash["attention_sink_bias"] = True
    if config.conv_kernel_size:
        dflash["conv_kernel_size"] = config.conv_kernel_size
        dflash["conv_group_size"] = config.conv_group_size
    if config.head is not None:
        dflash |= {"projector_type": "lilicorr", "lilicorr_enabled": True}
        dflash |= {f"lilicorr_{key}": value for key, value in asdict(config.head).items()}
    return {
        "architectures": [LILICORR_ARCHITECTURE if config.head else DFLASH_ARCHITECTURE],
        "model_type": "qwen3",
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        **{key: getattr(config, key) for key in _SAME_NAME},
        **{key: getattr(config, key) for key in _WHERE_SET if getattr(config, key)},
        **({} if config.is_causal is None else {"is_causal": config.is_causal}),
        "use_sliding_window": bool(config.sliding_layers),
        "layer_types": [
            "sliding_attention" if i in config.sliding_layers else "full_attention"
            for i in range(config.num_hidden_layers)
        ],
        "dflash_config": dflash,
    }
