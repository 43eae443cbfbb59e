"""A drafter's geometry and settings, whatever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MARGINAL_TOPK, _CONDITIONAL_TOPK, _DOMINO_POOL = 8, 16, 512
LAGUNA, MUSE = "DFlashLagunaForCausalLM", "MuseGlimmerAssistantModel"


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The LiLiCorr head. In config.json each field is `dflash_config.lilicorr_<name>`."""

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
    """Latent attention (MLA), under DeepSeek's names."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """A DFlash backbone with at most one head: LiLiCorr's, DFlash2's, DSpark's or Domino's."""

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
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    # None: full layers see the whole block, sliding layers only what came before.
    is_causal: bool | None = None
    # The layers that attend to the last `sliding_window` positions only.
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    attention_sinks: bool = False
    # In-block grouped convolutions; both are 0 where there are none.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    has_embed_tokens: bool = False
    has_own_lm_head: bool = False
    has_mask_embedding: bool = False
    # The leading channels of each attention head that RoPE turns; None for all.
    rotary_dim: int | None = None
    rope_is_neox_style: bool = True
    # None: whatever the target itself multiplies its table by, as Gemma does.
    input_embedding_scale: float | None = None
    attention_value_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    # The bonus token's own row drafts the first token.
    sample_from_anchor: bool = False
    # Row i of the drafter's LM head is then the token i + d2t[i].
    draft_vocab_size: int | None = None
    selector_rank: int = 0
    selector_top_k: int = 0
    markov_rank: int = 0
    # Of Domino's state, and of its correction to the logits.
    gru_hidden_dim: int = 0
    emb_dim: int = 0
    # Of DSpark's confidence head, which is kept for other engines; 0 where there is none.
    confidence_inputs: int = 0
    # LAGUNA norms each aux hidden state, and the context again in each layer. MUSE tells a
    # Muse Glimmer target that `target_layer_ids` name outputs, as they do for any other target.
    family: str | None = None
    # Laguna's softplus gate on the attention's output: "per-head" or "per-element".
    gating: str | None = None
    # The slope and the limit of gpt-oss's SwiGLU; None for SiLU.
    swiglu: tuple[float, float] | None = None
    # With it, each head has a key of its own, whose last `rotary_dim` channels RoPE turns.
    latent: LatentConfig | None = None
    # The target's real tokens, where the rest of `vocab_size` is padding. No file states it.
    unpadded_vocab_size: int | None = None

    @property
    def kind(self) -> str:
        if self.head is not None:
            return "LiLiCorr"
        if self.gru_hidden_dim:
            return "Domino"
        return "DFlash2" if self.selector_rank else "DSpark" if self.markov_rank else "DFlash"

    @property
    def num_slots(self) -> int:
        return self.block_size - 1 + (self.sample_from_anchor and self.head is None)

    @property
    def gate_size(self) -> int:
        sizes = {None: 0, "per-head": 1, "per-element": self.head_dim}
        return self.num_attention_heads * sizes[self.gating]

    @property
    def logits_size(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def token_count(self) -> int:
        """The target draws only tokens below this, so no other may be drafted."""
        return self.unpadded_vocab_size or self.vocab_size

    @property
    def draftable_rows(self) -> int:
        """The leading rows of the LM head that stand for such tokens."""
        return self.draft_vocab_size or self.token_count

    @property
    def topk(self) -> int:
        """K, the candidates of a slot."""
        if self.head is not None:
            return self.head.candidate_topk
        free = _CONDITIONAL_TOPK if self.markov_rank or self.gru_hidden_dim else _MARGINAL_TOPK
        return min(self.selector_top_k or free, self.draftable_rows)

    @property
    def pool(self) -> int:
        """The likeliest tokens of a slot that the head reads. Only Domino's chooses among them."""
        return min(_DOMINO_POOL, self.draftable_rows) if self.gru_hidden_dim else self.topk
