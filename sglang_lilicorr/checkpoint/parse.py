"""config.json to a DrafterConfig. Nothing that changes the drafts is guessed."""

from collections.abc import Mapping
from typing import Any

from sglang_lilicorr.checkpoint.config import DrafterConfig, HeadConfig
from sglang_lilicorr.checkpoint.fields import Fields

LILICORR_ARCHITECTURE = "LiLiCorrDraftModel"
DFLASH_ARCHITECTURE = "DFlashDraftModel"
SERVED_ARCHITECTURE = "LiLiCorrTreeDraftModel"  # Our model class in SGLang; never exported.

# Settings that would change the drafts and that we do not implement, with their neutral value.
_NEUTRAL: dict[str, Any] = {
    "hidden_act": "silu",
    "use_gemma_norm": False,
    "partial_rotary_factor": 1,
    "rope_is_neox_style": True,
    "is_neox_style": True,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "attention_value_scale": 1,
    "sample_from_anchor": False,
}


def parse_config(raw: Any, source: str = "config.json") -> DrafterConfig:
    if not isinstance(raw, Mapping):
        raise Fields({}, source).error("the file must hold one JSON object.")
    fields = Fields(raw, source)
    has_head = _has_head(fields)
    for key, neutral in _NEUTRAL.items():
        if fields.get(key, neutral) != neutral:
            raise fields.error(f"`{key}` is {fields.get(key)!r}; only {neutral!r} is supported.")

    hidden = fields.integer("hidden_size")
    layers = fields.integer("num_hidden_layers")
    heads = fields.integer("num_attention_heads")
    kv_heads = fields.integer("num_key_value_heads")
    fields.divisible("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    vocab = fields.integer("vocab_size")
    if fields.get("draft_vocab_size", vocab) != vocab:
        raise fields.error("`draft_vocab_size` must be `vocab_size`: LiLiCorr needs every token.")
    mask = fields.integer("mask_token_id", minimum=0)
    if mask >= vocab:
        raise fields.error(f"`mask_token_id` ({mask}) must be below `vocab_size` ({vocab}).")
    return DrafterConfig(
        block_size=fields.integer("block_size", minimum=2),
        hidden_size=hidden,
        intermediate_size=fields.integer("intermediate_size"),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=fields.integer("head_dim"),
        vocab_size=vocab,
        max_position_embeddings=fields.integer("max_position_embeddings"),
        rms_norm_eps=fields.number("rms_norm_eps"),
        mask_token_id=mask,
        head=_head(fields, hidden) if has_head else None,
        attention_bias=fields.flag("attention_bias"),
        attention_sinks=fields.flag("attention_sink_bias"),
        has_embed_tokens=fields.flag("has_embed_tokens"),
        has_own_lm_head=fields.flag("has_own_lm_head"),
        is_causal=_causality(fields),
        **_taps(fields),
        **_rope(fields),
        **_window(fields, layers),
        **_convolutions(fields, hidden),
    )


def _has_head(fields: Fields) -> bool:
    names = fields.require("architectures")
    if names not in ([LILICORR_ARCHITECTURE], [DFLASH_ARCHITECTURE], [SERVED_ARCHITECTURE]):
        raise fields.error(
            f"`architectures` is {names!r}, but a drafter must be "
            f'["{LILICORR_ARCHITECTURE}"] or ["{DFLASH_ARCHITECTURE}"].'
        )
    projector = fields.get("projector_type")
    if projector not in (None, "lilicorr"):
        raise fields.error(f"`projector_type` {projector!r} is not supported; 'lilicorr' is.")
    return names == [LILICORR_ARCHITECTURE] or projector == "lilicorr"


def _head(fields: Fields, backbone_width: int) -> HeadConfig:
    known = {f"lilicorr_{name}" for name in (*HeadConfig.__annotations__, "enabled")}
    if unknown := [key for key in fields if key.startswith("lilicorr_") and key not in known]:
        raise fields.error(f"the key `{unknown[0]}` is unexpected. The head has {sorted(known)}.")
    if not fields.flag("lilicorr_enabled", default=True):
        raise fields.error("`lilicorr_enabled` is false in a LiLiCorr drafter. Set it to true.")
    head = HeadConfig(
        candidate_topk=fields.integer("lilicorr_candidate_topk"),
        hidden_size=fields.integer("lilicorr_hidden_size", minimum=0) or backbone_width,
        num_layers=fields.integer("lilicorr_num_layers"),
        num_heads=fields.integer("lilicorr_num_heads"),
        mlp_ratio=fields.number("lilicorr_mlp_ratio"),
        factor_dim=fields.integer("lilicorr_factor_dim"),
        vector_eps=fields.number("lilicorr_vector_eps"),
        logit_scale=fields.number("lilicorr_logit_scale"),
    )
    if head.candidate_topk not in (1, 2, 4, 8, 16):
        raise fields.error(
            f"`lilicorr_candidate_topk` must be 1, 2, 4, 8 or 16, not {head.candidate_topk}."
        )
    fields.divisible("lilicorr_hidden_size", head.hidden_size, "lilicorr_num_heads", head.num_heads)
    return head


def _taps(fields: Fields) -> dict[str, Any]:
    ids = fields.require("target_layer_ids")
    if not (
        isinstance(ids, list)
        and ids
        and all(type(i) is int and i >= 0 for i in ids)
        and ids == sorted(set(ids))
    ):
        raise fields.error(f"`target_layer_ids` must be rising layer numbers, not {ids!r}.")
    depth = None
    if "num_target_layers" in fields:
        depth = fields.integer("num_target_layers")
        if ids[-1] >= depth:
            raise fields.error(
                f"`target_layer_ids` names layer {ids[-1]}, but `num_target_layers` is {depth}."
            )
    return {"target_layer_ids": tuple(ids), "num_target_layers": depth}


def _causality(fields: Fields) -> bool | None:
    for key in ("is_causal", "causal"):
        if key in fields:
            return fields.flag(key)
    return False if fields.flag("sliding_window_non_causal") else None


def _rope(fields: Fields) -> dict[str, Any]:
    key = "rope_parameters" if "rope_parameters" in fields else "rope_scaling"
    given = fields.get(key, {})
    if not isinstance(given, Mapping):
        raise fields.error(f"`{key}` must be an object, not {given!r}.")
    scaling = dict(given)
    theta = scaling.pop("rope_theta", None) or fields.require("rope_theta")
    for name in ("partial_rotary_factor", "rope_dim", "mrope_section"):
        if scaling.pop(name, 1) != 1:
            raise fields.error(f"`{key}.{name}` is not supported.")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return {
        "rope_theta": fields.positive("rope_theta", theta),
        "rope_scaling": None if kind == "default" else scaling,
    }


def _window(fields: Fields, layers: int) -> dict[str, Any]:
    if fields.flag("use_swa"):
        size = fields.integer("swa_window_size")
        return {"sliding_layers": tuple(range(layers)), "sliding_window": size}
    kinds = fields.get("layer_types", [])
    if "layer_types" in fields and not (
        isinstance(kinds, list)
        and len(kinds) == layers
        and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    ):
        raise fields.error(
            f"`layer_types` must give 'full_attention' or 'sliding_attention' for each of the "
            f"{layers} layers in `num_hidden_layers`, not {kinds!r}."
        )
    sliding = tuple(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
    if not sliding or not fields.flag("use_sliding_window", default=True):
        return {}
    return {"sliding_layers": sliding, "sliding_window": fields.integer("sliding_window")}


def _convolutions(fields: Fields, hidden: int) -> dict[str, Any]:
    if not (fields.get("conv_kernel_size") or fields.get("conv_group_size")):
        return {}
    taps, group = fields.integer("conv_kernel_size"), fields.integer("conv_group_size")
    fields.divisible("hidden_size", hidden, "conv_group_size", group)
    return {"conv_kernel_size": taps, "conv_group_size": group}
