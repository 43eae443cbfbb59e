"""A drafter's shape: chosen from the target's size, or taken over from an existing drafter."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from sglang_lilicorr.checkpoint.config import DrafterConfig, HeadConfig
from sglang_lilicorr.checkpoint.fit import count_layers
from sglang_lilicorr.data import chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.model import Target


class _Size(NamedTuple):
    block: int
    layers: int
    aux_layers: int
    head_dim: int
    max_kv_heads: int
    mlp_ratio: float
    head_width: int
    head_layers: int


# By the least number of parameters in the target. The last row is the LiLiCorr paper's.
_SIZES = {
    0: _Size(8, 2, 3, 64, 16, 16 / 9, 128, 1),
    1e9: _Size(8, 3, 3, 128, 8, 3, 512, 1),
    3e9: _Size(16, 5, 5, 128, 8, 3, 1024, 2),
}
_MAX_SHARDS = 8
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
UNTRAINED = "untrained"
"""As a drafter's path, it asks for one with this shape and random weights."""


class TargetSummary(NamedTuple):
    """What a drafter's shape follows."""

    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    vocab: int
    depth: int
    parameters: float
    stop_tokens: frozenset[int]

    @classmethod
    def of(cls, target: Target) -> TargetSummary:
        vocab, width = target.lm_head.shape
        if width != target.config.hidden_size:
            raise LiLiCorrError(
                f"The target's LM head is {width} wide and its layers {target.config.hidden_size}. "
                "The DFlash format has one width for both, so it cannot draft for this target."
            )
        parameters = sum(parameter.numel() for parameter in target.model.parameters())
        sizes = vocab, len(target.layers), parameters
        return cls(target.config, target.tokenizer, *sizes, target.stop_tokens)

    @classmethod
    def estimated(
        cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
    ) -> TargetSummary:
        """Without the weights."""
        width, vocab, depth = config.hidden_size, config.vocab_size, count_layers(config)
        experts = max(getattr(config, name, None) or 1 for name in _EXPERTS)
        parameters = vocab * width + depth * width**2 * (3 + 8 * max(1, experts / 8))
        return cls(config, tokenizer, vocab, depth, parameters, frozenset({tokenizer.eos_token_id}))


def choose_config(
    target: TargetSummary, init: DrafterConfig | None, block_size: int | None, convolutions: bool
) -> DrafterConfig:
    size = _SIZES[max(least for least in _SIZES if least <= target.parameters)]
    vocab, width = target.vocab, target.config.hidden_size
    config = init or _backbone(target, size, vocab)
    _check_fit(config, target, vocab)
    _check_trainable(config)
    if block_size and block_size != config.block_size:
        if config.head:
            raise LiLiCorrError(
                f"The --init drafter's head is built for blocks of {config.block_size}. "
                "Leave out --block-size; a server can still draft shorter blocks."
            )
        config = replace(config, block_size=block_size)
    if convolutions and not config.conv_kernel_size:
        config = replace(config, conv_kernel_size=2, conv_group_size=math.gcd(width, 32))
    return config if config.head else replace(config, head=_head(min(size.head_width, width), size))


def _backbone(target: TargetSummary, size: _Size, vocab: int) -> DrafterConfig:
    width, depth = target.config.hidden_size, target.depth
    target_heads = getattr(target.config, "num_attention_heads", None) or _MAX_SHARDS
    heads, kv_heads = head_counts(width // size.head_dim, size.max_kv_heads, target_heads)
    # Stock SGLang reads a layer's output on its way into the next one, so never the last's.
    last = max(0, depth - 2)
    first = min(2, last // size.aux_layers)
    aux_layers = {
        round(first + (last - first) * i / (size.aux_layers - 1)) for i in range(size.aux_layers)
    }
    return DrafterConfig(
        block_size=size.block,
        hidden_size=width,
        intermediate_size=64 * math.ceil(round(width * size.mlp_ratio) / 64),
        num_hidden_layers=size.layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size.head_dim,
        vocab_size=vocab,
        max_position_embeddings=getattr(target.config, "max_position_embeddings", None) or 32768,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        mask_token_id=_mask_token(target, vocab),
        target_layer_ids=tuple(sorted(aux_layers)),
        num_target_layers=depth,
        is_causal=False,
        head=None,
    )


def head_counts(least: int, max_kv_heads: int, target_heads: int) -> tuple[int, int]:
    """Query and KV heads that split over 2, 4 or 8 GPUs wherever the target's do."""
    shards = math.gcd(target_heads, _MAX_SHARDS)
    heads = shards * max(1, math.ceil(least / shards))
    return heads, max(n for n in range(shards, max_kv_heads + 1, shards) if heads % n == 0)


def _head(width: int, size: _Size) -> HeadConfig:
    return HeadConfig(
        candidate_topk=8,
        hidden_size=width,
        num_layers=size.head_layers,
        num_heads=math.gcd(width, 4 if width <= 256 else 8),
        mlp_ratio=2.0,
        factor_dim=width,
        vector_eps=1e-4,
        logit_scale=8.0,
    )


def _mask_token(target: TargetSummary, vocab: int) -> int:
    """A token that answers do not contain: a spare special one, else the vocabulary's last."""
    tokenizer = target.tokenizer
    named = tokenizer.get_vocab().get("<|MASK|>")  # Stock insists on this one where it exists.
    used = {*chat.encode(tokenizer, [{"role": "user", "content": "a"}]), *target.stop_tokens}
    spare = [i for i, t in tokenizer.added_tokens_decoder.items() if t.special and i not in used]
    choices = [named, *sorted(spare, reverse=True), len(tokenizer) - 1, vocab - 1]
    return next(token for token in choices if token is not None and token < vocab)


def _check_fit(config: DrafterConfig, target: TargetSummary, vocab: int) -> None:
    depth = target.depth
    needed_depth = config.num_target_layers or max(depth, config.target_layer_ids[-1] + 1)
    for what, wanted, found in (
        ("hidden size", config.hidden_size, target.config.hidden_size),
        ("vocabulary size", config.vocab_size, vocab),
        ("layer count", needed_depth, depth),
    ):
        if wanted != found:
            raise LiLiCorrError(
                f"The --init drafter is for a target with {what} {wanted}, but this one's is "
                f"{found}. Give a drafter of the same base model, or leave out --init."
            )


def _check_trainable(config: DrafterConfig) -> None:
    if config.kind in ("DFlash2", "DSpark", "Domino"):
        raise LiLiCorrError(
            f"Training would drop the --init drafter's {config.kind} head. If you want that, run "
            "`lilicorr convert --backbone-only` on it first. `lilicorr adapt` keeps the head."
        )
    for name, neutral in (
        ("sample_from_anchor", False),
        ("draft_vocab_size", None),
        ("output_multiplier", 1),
        ("final_logit_softcapping", None),
    ):
        if getattr(config, name) != neutral:
            raise LiLiCorrError(
                f"A drafter with `{name}` is trained further only by `lilicorr adapt`. Leave "
                "out --init."
            )
