"""Chooses a new drafter's shape from the target's size, or takes it from an existing drafter."""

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
    """Holds the dimensions of a drafter that depend only on the target's number of parameters."""

    block_size: int
    layers: int
    aux_layers: int
    head_dim: int
    """The size of each of the backbone's attention heads."""
    max_kv_heads: int
    mlp_ratio: float
    head_width: int
    """The hidden size of the LiLiCorr head."""
    head_layers: int


# Each key is the least number of parameters in the target. The last row is the LiLiCorr paper's.
_SIZES = {
    0: _Size(8, 2, 3, 64, 16, 16 / 9, 128, 1),
    1e9: _Size(8, 3, 3, 128, 8, 3, 512, 1),
    3e9: _Size(16, 5, 5, 128, 8, 3, 1024, 2),
}
_MAX_TP_SIZE = 8
_EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")
UNTRAINED = "untrained"
"""Given as the drafter's path, this asks for a drafter of the default shape with random weights."""


class TargetSummary(NamedTuple):
    """Holds the facts about a target from which its drafter's shape follows."""

    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    num_layers: int
    num_parameters: float
    stop_tokens: frozenset[int]

    @classmethod
    def of(cls, target: Target) -> TargetSummary:
        """Summarise a target that has been loaded."""
        vocab_size, lm_head_size = target.lm_head.shape
        hidden_size = target.config.hidden_size
        if lm_head_size != hidden_size:
            raise LiLiCorrError(
                f"The target's LM head is {lm_head_size} wide and its layers {hidden_size}. "
                "The DFlash format has one width for both, so it cannot draft for this target."
            )
        return cls(
            config=target.config,
            tokenizer=target.tokenizer,
            vocab_size=vocab_size,
            num_layers=len(target.layers),
            num_parameters=sum(parameter.numel() for parameter in target.model.parameters()),
            stop_tokens=target.stop_tokens,
        )

    @classmethod
    def estimated(
        cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
    ) -> TargetSummary:
        """Summarise a target from its configuration, with a rough count of its parameters."""
        hidden_size = config.hidden_size
        num_layers = count_layers(config)
        experts = max(getattr(config, name, None) or 1 for name in _EXPERT_COUNT_FIELDS)
        # In units of the hidden size squared, this counts 3 for attention and 8 for a dense MLP. It
        # takes an expert to be an eighth of such an MLP.
        per_layer = hidden_size**2 * (3 + 8 * max(1, experts / 8))
        return cls(
            config=config,
            tokenizer=tokenizer,
            vocab_size=config.vocab_size,
            num_layers=num_layers,
            num_parameters=config.vocab_size * hidden_size + num_layers * per_layer,
            stop_tokens=frozenset({tokenizer.eos_token_id}),
        )


def choose_config(
    target: TargetSummary,
    init: DrafterConfig | None,
    block_size: int | None,
    convolutions: bool,
    head_only: bool = False,
) -> DrafterConfig:
    """Return the configuration of a drafter to train, which always has a LiLiCorr head.

    It extends `init`, the configuration of the --init drafter, if there is one.
    """
    size = _SIZES[max(least for least in _SIZES if least <= target.num_parameters)]
    hidden_size = target.config.hidden_size
    config = init or _backbone_config(target, size)
    _check_fit(config, target)
    _check_trainable(config, head_only)
    if block_size and block_size != config.block_size:
        if config.head:
            raise LiLiCorrError(
                f"The --init drafter's head is built for blocks of {config.block_size}. "
                "Leave out --block-size; a server can still draft shorter blocks."
            )
        config = replace(config, block_size=block_size)
    if convolutions and not config.conv_kernel_size:
        config = replace(config, conv_kernel_size=2, conv_group_size=math.gcd(hidden_size, 32))
    if not config.head:
        config = replace(config, head=_head_config(min(size.head_width, hidden_size), size))
    return config


def head_counts(least: int, max_kv_heads: int, target_heads: int) -> tuple[int, int]:
    """Choose numbers of query and KV heads that split over 2, 4 or 8 GPUs if the target's do.

    There are at least `least` query heads.
    """
    tp_size = math.gcd(target_heads, _MAX_TP_SIZE)
    heads = tp_size * max(1, math.ceil(least / tp_size))
    kv_choices = range(tp_size, max_kv_heads + 1, tp_size)
    return heads, max(kv_heads for kv_heads in kv_choices if heads % kv_heads == 0)


def _backbone_config(target: TargetSummary, size: _Size) -> DrafterConfig:
    hidden_size = target.config.hidden_size
    target_heads = getattr(target.config, "num_attention_heads", None) or _MAX_TP_SIZE
    heads, kv_heads = head_counts(hidden_size // size.head_dim, size.max_kv_heads, target_heads)
    return DrafterConfig(
        block_size=size.block_size,
        hidden_size=hidden_size,
        intermediate_size=64 * math.ceil(round(hidden_size * size.mlp_ratio) / 64),
        num_hidden_layers=size.layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size.head_dim,
        vocab_size=target.vocab_size,
        max_position_embeddings=getattr(target.config, "max_position_embeddings", None) or 32768,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        mask_token_id=_mask_token(target),
        target_layer_ids=_spread_aux_layers(target.num_layers, size.aux_layers),
        num_target_layers=target.num_layers,
        is_causal=False,
        head=None,
    )


def _spread_aux_layers(num_layers: int, count: int) -> tuple[int, ...]:
    """Choose up to `count` layers of the target, evenly spaced."""
    # Stock SGLang reads a layer's output on its way into the next layer, so it cannot read the
    # output of the last one.
    last = max(0, num_layers - 2)
    first = min(2, last // count)
    layers = {round(first + (last - first) * index / (count - 1)) for index in range(count)}
    return tuple(sorted(layers))


def _head_config(hidden_size: int, size: _Size) -> HeadConfig:
    return HeadConfig(
        candidate_topk=8,
        hidden_size=hidden_size,
        num_layers=size.head_layers,
        num_heads=math.gcd(hidden_size, 4 if hidden_size <= 256 else 8),
        mlp_ratio=2.0,
        factor_dim=hidden_size,
        vector_eps=1e-4,
        logit_scale=8.0,
    )


def _mask_token(target: TargetSummary) -> int:
    """Choose a token that answers do not contain: a spare special token, or else the last one."""
    tokenizer = target.tokenizer
    # If the vocabulary has this token, stock SGLang accepts no other as the mask.
    named_mask = tokenizer.get_vocab().get("<|MASK|>")
    template_tokens = chat.encode(tokenizer, [{"role": "user", "content": "a"}])
    in_use = {*template_tokens, *target.stop_tokens}
    spare = [
        token
        for token, entry in tokenizer.added_tokens_decoder.items()
        if entry.special and token not in in_use
    ]
    choices = [named_mask, *sorted(spare, reverse=True), len(tokenizer) - 1, target.vocab_size - 1]
    return next(token for token in choices if token is not None and token < target.vocab_size)


def _check_fit(config: DrafterConfig, target: TargetSummary) -> None:
    # A drafter that does not name its target's depth fits any target that has its aux layers.
    least_layers = config.target_layer_ids[-1] + 1
    needed_layers = config.num_target_layers or max(target.num_layers, least_layers)
    for what, wanted, found in (
        ("hidden size", config.hidden_size, target.config.hidden_size),
        ("vocabulary size", config.vocab_size, target.vocab_size),
        ("layer count", needed_layers, target.num_layers),
    ):
        if wanted != found:
            raise LiLiCorrError(
                f"The --init drafter is for a target with {what} {wanted}, but this one's is "
                f"{found}. Give a drafter of the same base model, or leave out --init."
            )


def _check_trainable(config: DrafterConfig, head_only: bool) -> None:
    """Refuse an --init drafter with a feature that only `lilicorr adapt` can train."""
    if config.kind in ("DFlash2", "DSpark", "Domino"):
        raise LiLiCorrError(
            f"Training would drop the --init drafter's {config.kind} head. If you want that, run "
            "`lilicorr convert --backbone-only` on it first. `lilicorr adapt` keeps the head."
        )
    if config.draft_vocab_size:
        raise LiLiCorrError(
            "The --init drafter has a `draft_vocab_size`, and a LiLiCorr head needs the whole "
            "vocabulary. Leave out --init, or train it further with `lilicorr adapt`."
        )
    for name, default in (
        ("sample_from_anchor", False),
        ("output_multiplier", 1),
        ("final_logit_softcapping", None),
    ):
        if getattr(config, name) != default and not head_only:
            raise LiLiCorrError(
                f"The backbone of a drafter with `{name}` is trained further only by `lilicorr "
                "adapt`. Add --head-only, or leave out --init."
            )
