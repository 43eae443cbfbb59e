"""Checks by their sizes that a drafter was made for a target, and handles a padded vocabulary."""

from dataclasses import replace

import torch
from transformers import PretrainedConfig

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.errors import LiLiCorrError

_INDEXED_BY_DRAFT_TOKEN = "lm_head.weight", "markov_head.markov_w2.weight"


def count_layers(text_config: PretrainedConfig) -> int:
    """Count the layers that a token passes. A looped model runs its layers several times."""
    return text_config.num_hidden_layers * getattr(text_config, "num_loops", 1)


def count_tokens(text_config: PretrainedConfig) -> int:
    """Count the tokens that the target can draw. An embedding may have more rows (Inkling)."""
    unpadded = getattr(text_config, "unpadded_vocab_size", None)
    return int(min(unpadded or text_config.vocab_size, text_config.vocab_size))


def without_padding(
    config: DrafterConfig, tensors: Tensors, tokens: int
) -> tuple[DrafterConfig, Tensors]:
    """Return the drafter restricted to drafting the target's `tokens` real tokens.

    It can still embed the padding's ids, since its mask token may be one of them.
    """
    if tokens >= config.vocab_size:
        return config, tensors
    config = replace(config, unpadded_vocab_size=tokens)
    if not config.draft_vocab_size:
        return config, tensors
    ids = tensors["d2t"] + torch.arange(config.draft_vocab_size)
    is_real = ids < tokens
    count = int(is_real.sum())
    kept = {name: tensors[name][is_real] for name in _INDEXED_BY_DRAFT_TOKEN if name in tensors}
    kept["d2t"] = ids[is_real] - torch.arange(count)
    return replace(config, draft_vocab_size=count), tensors | kept


def check_fit(drafter: DrafterConfig, text_config: PretrainedConfig, model_path: str) -> None:
    """Raise unless the drafter's width, vocabulary and layers are those of the target.

    `text_config` is transformers' configuration of the target's language model.
    """
    layers = count_layers(text_config)
    # SGLang's `vocab_size` leaves out the padding, and transformers' counts it.
    rows = getattr(text_config, "padded_vocab_size", None) or text_config.vocab_size
    fits_vocabulary = count_tokens(text_config) <= drafter.vocab_size <= rows
    for key, trained, actual in (
        ("hidden_size", drafter.hidden_size, text_config.hidden_size),
        ("vocab_size", drafter.vocab_size, drafter.vocab_size if fits_vocabulary else rows),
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
