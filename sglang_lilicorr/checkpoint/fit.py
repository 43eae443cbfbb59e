"""Whether a drafter was made for a target, as far as their sizes tell."""

from typing import Any

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError


def count_layers(text_config: Any) -> int:
    return text_config.num_hidden_layers * getattr(text_config, "num_loops", 1)


def check_fit(drafter: DrafterConfig, text_config: Any, model_path: str) -> None:
    """`text_config` is transformers' configuration of the target's language model."""
    layers = count_layers(text_config)
    for key, trained, actual in (
        ("hidden_size", drafter.hidden_size, text_config.hidden_size),
        ("vocab_size", drafter.vocab_size, text_config.vocab_size),
        ("num_target_layers", drafter.num_target_layers or layers, layers),
    ):
        if trained != actual:
            raise LiLiCorrError(
                f"The drafter's `{key}` is {trained}, but {model_path} has {actual}. "
                "Use a drafter that was trained for this model."
            )
    if drafter.target_layer_ids[-1] >= layers:
        raise LiLiCorrError(
            f"The drafter's `target_layer_ids` names layer {drafter.target_layer_ids[-1]}, but "
            f"{model_path} has {layers} layers, counted from 0. Use a drafter that was trained "
            "for it; or, if the layers were counted from 1, lower each by one."
        )
