"""Describes a drafter's geometry and settings, whatever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# These give K where the files do not: for a drafter without a head, and for one with a head.
_MARGINAL_TOPK = 8
_CONDITIONAL_TOPK = 16
# Domino's head chooses its candidates among this many of the backbone's likeliest tokens.
_DOMINO_POOL = 512

# These two architectures need special handling: see `DrafterConfig.family`.
LAGUNA = "DFlashLagunaForCausalLM"
MUSE = "MuseGlimmerAssistantModel"


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The sizes of the LiLiCorr head. In config.json each is `dflash_config.lilicorr_<name>`."""

    candidate_topk: int
    hidden_size: int
    num_layers: int
    num_heads: int
    mlp_ratio: float
    factor_dim: int
    vector_eps: float
    logit_scale: float

    @property
    def mlp_size(self) -> int:
        return int(self.hidden_size * self.mlp_ratio)


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """The sizes of latent attention (MLA), under DeepSeek's names."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Describes a DFlash backbone with at most one head: LiLiCorr, DFlash2, DSpark or Domino."""

    block_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    head: HeadConfig | None
    num_target_layers: int | None = None
    # This is the longest text, prompt and answer together, that training is known to have shown it.
    trained_context_length: int | None = None
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    # If this is None, full layers see the whole block, and sliding layers only earlier tokens.
    is_causal: bool | None = None
    # These layers attend to the last `sliding_window` positions only.
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    attention_sinks: bool = False
    # These size the grouped convolutions inside a block. Both are 0 if there are none.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    has_embed_tokens: bool = False
    has_own_lm_head: bool = False
    has_mask_embedding: bool = False
    # RoPE rotates this many leading channels of each attention head, or all if it is None.
    rotary_dim: int | None = None
    rope_is_neox_style: bool = True
    # If this is None, embeddings are scaled as the target scales its own, which Gemma does.
    input_embedding_scale: float | None = None
    attention_value_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    # If set, the bonus token's own row drafts the first token, so a block has one more slot.
    sample_from_anchor: bool = False
    # If set, the drafter's LM head has only this many rows, and row i is the token i + d2t[i].
    draft_vocab_size: int | None = None
    # These are the rank and the K of DFlash2's head. They are 0 in other kinds of drafter.
    selector_rank: int = 0
    selector_top_k: int = 0
    # This is the rank of DSpark's head, or 0 in other kinds of drafter.
    markov_rank: int = 0
    # These are the widths of Domino's GRU state, and of its correction to the logits.
    gru_hidden_dim: int = 0
    emb_dim: int = 0
    # This is the input width of DSpark's confidence head, or 0 if there is none. We do not run
    # that head, but keep it in an export for other engines.
    confidence_inputs: int = 0
    # This is LAGUNA, MUSE or None. A Laguna drafter normalises each aux hidden state, and the
    # context again in each layer. MUSE tells a Muse Glimmer target that `target_layer_ids` name
    # the layers' outputs, as they do for any other target.
    family: str | None = None
    # Laguna has a softplus gate on the attention's output, either "per-head" or "per-element".
    gating: str | None = None
    # These are the slope and the limit of gpt-oss's SwiGLU. If None, the MLP uses SiLU.
    swiglu: tuple[float, float] | None = None
    # With latent attention each head has its own key, whose last `rotary_dim` channels are rotated.
    latent: LatentConfig | None = None
    # This counts the target's real tokens if the rest of `vocab_size` is padding. It is not in
    # the drafter's files: `fit.without_padding` sets it.
    unpadded_vocab_size: int | None = None

    @property
    def kind(self) -> str:
        if self.head is not None:
            return "LiLiCorr"
        if self.gru_hidden_dim:
            return "Domino"
        if self.selector_rank:
            return "DFlash2"
        return "DSpark" if self.markov_rank else "DFlash"

    @property
    def num_slots(self) -> int:
        """The number of tokens that one block drafts."""
        # The LiLiCorr head's tensors always have B-1 slots, whichever rows it reads.
        bonus_row_drafts = self.sample_from_anchor and self.head is None
        return self.block_size if bonus_row_drafts else self.block_size - 1

    @property
    def gate_size(self) -> int:
        """The number of outputs of Laguna's attention gate, or 0 without one."""
        sizes = {None: 0, "per-head": 1, "per-element": self.head_dim}
        return self.num_attention_heads * sizes[self.gating]

    @property
    def logits_size(self) -> int:
        """The number of rows of the LM head that the drafter uses."""
        return self.draft_vocab_size or self.vocab_size

    @property
    def token_count(self) -> int:
        """The number of tokens that the target can draw. No higher id may be drafted."""
        return self.unpadded_vocab_size or self.vocab_size

    @property
    def draftable_rows(self) -> int:
        """The number of leading rows of the LM head that stand for tokens the target can draw."""
        return self.draft_vocab_size or self.token_count

    @property
    def topk(self) -> int:
        """K, the number of candidates at each slot."""
        if self.head is not None:
            return self.head.candidate_topk
        default = _CONDITIONAL_TOPK if self.markov_rank or self.gru_hidden_dim else _MARGINAL_TOPK
        return min(self.selector_top_k or default, self.draftable_rows)

    @property
    def pool(self) -> int:
        """How many of a slot's likeliest tokens the head reads. Only Domino reads more than K."""
        return min(_DOMINO_POOL, self.draftable_rows) if self.gru_hidden_dim else self.topk
