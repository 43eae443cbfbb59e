"""The ways in which a drafter's configuration can be wrong."""

from sglang_lilicorr.checkpoint.config import DrafterConfig


def faults(config: DrafterConfig) -> dict[str, tuple[str, object]]:
    """Each with its key and the wrong value."""
    aux_layers = config.target_layer_ids
    return {
        "taps too high": ("target_layer_ids", tuple(layer + 1 for layer in aux_layers)),
        "taps too low": ("target_layer_ids", tuple(layer - 1 for layer in aux_layers)),
        "RoPE style": ("rope_is_neox_style", False),
        "RoPE theta": ("rope_theta", 1e4),
        "mask token": ("mask_token_id", 1000),
        "causality": ("is_causal", True),
        "embedding scale": ("input_embedding_scale", config.hidden_size**0.5),
        "anchor": ("sample_from_anchor", True),
    }
