"""The settings that get lost between tools, and the values that each might have had."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.model.embedding import scale_of

_THETAS = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7)
_MOST_MASKS, _ALIKE = 32, 0.1


class Repair(NamedTuple):
    name: str
    key: str
    """In config.json, and in `DrafterConfig`."""
    value: Any


def repairs_of(config: DrafterConfig, target: Target, text: Text) -> Iterator[Repair]:
    for step in (-1, 1):
        aux_layers = tuple(layer + step for layer in config.target_layer_ids)
        if all(layer in text.streams for layer in aux_layers):
            yield Repair("taps off by one", "target_layer_ids", aux_layers)
    yield Repair("RoPE style", "rope_is_neox_style", not config.rope_is_neox_style)
    own = (getattr(target.config, "rope_parameters", None) or {}).get("rope_theta")
    for theta in sorted({*_THETAS, float(own or _THETAS[0])} - {config.rope_theta}):
        yield Repair("RoPE theta", "rope_theta", theta)
    if not config.has_mask_embedding:
        for token in _masks(config, target):
            yield Repair("mask token", "mask_token_id", token)
    for is_causal in (False, True):
        if {is_causal} != _causalities(config):
            yield Repair("causality", "is_causal", is_causal)
    scale = config.input_embedding_scale or scale_of(target.model.get_input_embeddings())
    for other in (1.0, config.hidden_size**0.5):
        if abs(other / scale - 1) > 0.01:
            yield Repair("embedding scale", "input_embedding_scale", other)
    yield Repair("anchor shift", "sample_from_anchor", not config.sample_from_anchor)


def _causalities(config: DrafterConfig) -> set[bool]:
    if config.is_causal is not None:
        return {config.is_causal}
    return {layer in config.sliding_layers for layer in range(config.num_hidden_layers)}


def _masks(config: DrafterConfig, target: Target) -> list[int]:
    """Trainers take a token called mask, a spare special one, or the first or last of a range."""
    tokenizer, now = target.tokenizer, config.mask_token_id
    added = tokenizer.added_tokens_decoder
    named = [token for token, entry in added.items() if "mask" in entry.content.lower()]
    ends = [len(tokenizer), len(tokenizer) - 1, config.vocab_size - 1, 0, now - 1, now + 1]
    roles = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id]
    inwards = [token for pair in zip(added, reversed(added), strict=True) for token in pair]
    tokens = dict.fromkeys([*named, *ends, *roles, *inwards])
    kept, table = [now], target.model.get_input_embeddings().weight
    for token in (token for token in tokens if token in range(config.vocab_size)):
        # Tokens that the target never learnt have nearly one embedding, and one stands for all.
        distance = (table[kept] - table[token]).norm(dim=1).min() / table[token].norm()
        if token not in kept and (config.has_embed_tokens or distance > _ALIKE):
            kept.append(token)
    return kept[1 : 1 + _MOST_MASKS]
