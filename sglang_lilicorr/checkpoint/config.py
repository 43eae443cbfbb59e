"""A drafter's geometry and settings, whatever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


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
class DrafterConfig:
    """A DFlash backbone and, unless `head` is None, its LiLiCorr head."""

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

    @property
    def num_slots(self) -> int:
        return self.block_size - 1
