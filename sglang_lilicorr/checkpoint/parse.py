"""config.json to a DrafterConfig. Nothing that changes the drafts is guessed."""

from collections.abc import Mapping
from typing import Any

from sglang_lilicorr.checkpoint.config import LAGUNA, MUSE, DrafterConfig, HeadConfig
from sglang_lilicorr.checkpoint.fields import Fields
from sglang_lilicorr.checkpoint.parse_attention import parse_attention

ARCHITECTURES = {
    "LiLiCorr": "LiLiCorrDraftModel",
    "DFlash": "DFlashDraftModel",
    "DFlash2": "DFlash2DraftModel",
    "DSpark": "DSparkDraftModel",
    "Domino": "DominoDraftModel",
}
_KINDS = {name: kind for kind, name in ARCHITECTURES.items()} | {
    "DFlash2BeamDraftModel": "DFlash2",
    "MiniMaxDFlash2DraftModel": "DFlash2",
    "DFlash2DominoDraftModel": "Domino",
    **dict.fromkeys(("Qwen3DSparkModel", "Lfm2DSparkDraftModel", "LingDSparkModel"), "DSpark"),
    **dict.fromkeys((LAGUNA, MUSE), "DFlash"),
}
_MUSE_DEFAULTS = {"vocab_size": 202_048, "is_causal": False}  # Its files leave them out.
_GATINGS = {True: "per-head", False: None, "disabled": None} | {
    name: name for name in ("per-head", "per-element")
}
_SPECULATORS, _TAPS = "speculators_model_type", "target_layer_ids"
# Settings that would change the drafts and that we do not implement, with the values that we do.
_SERVED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swigluoai"),
    "conditional_head": ("gru",),
    "use_hc": (False,),
    "fc_norm": (False,),
    "mlp_bias": (False,),
}
_MOST_LAYERS, _LONGEST_BLOCK, _MOST_CANDIDATES = 1024, 256, 64


def parse_config(raw: Any, source: str = "config.json") -> DrafterConfig:
    if not isinstance(raw, Mapping):
        raise Fields({}, source).error("the file must hold one JSON object.")
    if _SPECULATORS in raw and raw.get("lilicorr_hidden_size", 0) is None:
        raw = {**raw, "lilicorr_hidden_size": 0}
    family = next((name for name in (LAGUNA, MUSE) if raw.get("architectures") == [name]), None)
    fields = Fields(_MUSE_DEFAULTS | dict(raw) if family == MUSE else raw, source)
    kind = _kind(fields)
    hidden = fields.integer("hidden_size")
    for key, served in (_SERVED | {"target_hidden_size": (hidden,)}).items():
        if fields.get(key, served[0]) not in served:
            known = " or ".join(map(repr, served))
            raise fields.error(f"`{key}` is {fields.get(key)!r}; only {known} is supported.")

    layers = fields.integer("num_hidden_layers", maximum=_MOST_LAYERS)
    # `shift_label` is Model-Optimizer's name for it.
    from_anchor = fields.flag("shift_label", kind == "DSpark" and _SPECULATORS not in fields)
    return DrafterConfig(
        block_size=fields.integer("block_size", 2, _LONGEST_BLOCK),
        hidden_size=hidden,
        intermediate_size=fields.integer("intermediate_size"),
        num_hidden_layers=layers,
        max_position_embeddings=fields.integer("max_position_embeddings"),
        rms_norm_eps=fields.number("rms_norm_eps"),
        head=_head(fields, hidden) if kind == "LiLiCorr" else None,
        attention_bias=fields.flag("attention_bias"),
        attention_sinks=fields.flag("attention_sink_bias"),
        has_embed_tokens=fields.flag("has_embed_tokens"),
        has_own_lm_head=fields.flag("has_own_lm_head"),
        sample_from_anchor=fields.flag("sample_from_anchor", from_anchor),
        family=family,
        gating=_gating(fields) if family == LAGUNA else None,
        swiglu=_swiglu(fields),
        **_vocabulary(fields, kind),
        **_selector(fields, kind),
        **_scales(fields),
        **_aux_layers(fields),
        **_convolutions(fields, hidden),
        **parse_attention(fields, layers),
    )


def _kind(fields: Fields) -> str:
    by_type = {kind.lower(): kind for kind in ARCHITECTURES}

    def look_up(key: str, known: dict[str, str]) -> str:
        name = fields.require(key)
        name = name[0] if isinstance(name, list) and len(name) == 1 else name
        if not isinstance(name, str) or name not in known:
            raise fields.error(
                f"`{key}` is {name!r}, a kind of drafter that is not supported. "
                f"Use one of {', '.join(known)}."
            )
        return known[name]

    if _SPECULATORS in fields:
        return look_up(_SPECULATORS, by_type)
    kind = look_up("architectures", _KINDS)
    projector = look_up("projector_type", by_type) if "projector_type" in fields else kind
    if kind not in ("DFlash", projector):
        raise fields.error(f"`projector_type` says {projector}, but `architectures` says {kind}.")
    return projector


def _gating(fields: Fields) -> str | None:
    gating = fields.get("gating", True)
    if not isinstance(gating, str | bool) or gating not in _GATINGS:
        raise fields.error(f"`gating` is {gating!r}. Use 'per-head', 'per-element' or false.")
    return _GATINGS[gating]


def _swiglu(fields: Fields) -> tuple[float, float] | None:
    if fields.get("hidden_act") != "swigluoai":
        return None
    return fields.number("swiglu_alpha"), fields.number("swiglu_limit")


def _vocabulary(fields: Fields, kind: str) -> dict[str, Any]:
    vocab = fields.integer("vocab_size")
    mask = fields.integer("mask_token_id", 0, vocab - 1)
    drafted = (
        fields.integer("draft_vocab_size", 1, vocab) if "draft_vocab_size" in fields else vocab
    )
    if drafted < vocab and kind in ("LiLiCorr", "Domino"):
        raise fields.error(f"`draft_vocab_size` must be `vocab_size`: {kind} needs every token.")
    reduced = drafted if drafted < vocab else None
    return {"vocab_size": vocab, "mask_token_id": mask, "draft_vocab_size": reduced}


def _selector(fields: Fields, kind: str) -> dict[str, Any]:
    if kind == "DFlash2":
        top_k = fields.integer("selector_top_k", maximum=_MOST_CANDIDATES)
        return {"selector_rank": fields.integer("selector_rank"), "selector_top_k": top_k}
    if kind == "Domino":
        if (plain := fields.get("pure_draft_prefix_len", 1)) != 1:
            raise fields.error(f"`pure_draft_prefix_len` is {plain!r}; only 1 is supported.")
        return {key: fields.integer(key) for key in ("gru_hidden_dim", "emb_dim")}
    if kind != "DSpark" or fields.integer("markov_rank", minimum=0) == 0:
        return {}
    if (name := fields.get("markov_head_type", "vanilla")) != "vanilla":
        raise fields.error(f"`markov_head_type` {name!r} is not supported; 'vanilla' is.")
    return {"markov_rank": fields.integer("markov_rank")}


def _scales(fields: Fields) -> dict[str, Any]:
    cap = "final_logit_softcapping"
    return {
        "input_embedding_scale": fields.optional_number("input_embedding_scale"),
        "attention_value_scale": fields.optional_number("attention_value_scale") or 1.0,
        "output_multiplier": fields.optional_number("output_multiplier") or 1.0,
        cap: fields.number(cap) if fields.get(cap, 0) != 0 else None,
    }


def _head(fields: Fields, backbone_width: int) -> HeadConfig:
    known = {f"lilicorr_{name}" for name in (*HeadConfig.__annotations__, "enabled")}
    if unknown := [key for key in fields if key.startswith("lilicorr_") and key not in known]:
        raise fields.error(f"the key `{unknown[0]}` is unexpected. The head has {sorted(known)}.")
    if not fields.flag("lilicorr_enabled", default=True):
        raise fields.error("`lilicorr_enabled` is false in a LiLiCorr drafter. Set it to true.")
    head = HeadConfig(
        candidate_topk=fields.integer("lilicorr_candidate_topk"),
        hidden_size=fields.integer("lilicorr_hidden_size", minimum=0) or backbone_width,
        num_layers=fields.integer("lilicorr_num_layers", maximum=_MOST_LAYERS),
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


def _aux_layers(fields: Fields) -> dict[str, Any]:
    """The speculators layout counts the embedding as layer 0."""
    key, first = ("aux_hidden_state_layer_ids", 1) if _SPECULATORS in fields else (_TAPS, 0)
    ids = fields.require(key)
    if not (
        isinstance(ids, list)
        and ids
        and all(type(i) is int and i >= first for i in ids)
        and ids == sorted(set(ids))
    ):
        raise fields.error(f"`{key}` must be rising layer numbers from {first} on, not {ids!r}.")
    depth = fields.integer("num_target_layers") if "num_target_layers" in fields else None
    if depth is not None and ids[-1] - first >= depth:
        raise fields.error(
            f"`{key}` names layer {ids[-1]}, but `num_target_layers` is {depth}. The first layer "
            f"is {first}; if the layers were counted from {first + 1}, lower each by one."
        )
    return {_TAPS: tuple(i - first for i in ids), "num_target_layers": depth}


def _convolutions(fields: Fields, hidden: int) -> dict[str, Any]:
    if not (fields.get("conv_kernel_size") or fields.get("conv_group_size")):
        return {}
    taps, group = fields.integer("conv_kernel_size"), fields.integer("conv_group_size")
    fields.divisible("hidden_size", hidden, "conv_group_size", group)
    return {"conv_kernel_size": taps, "conv_group_size": group}
