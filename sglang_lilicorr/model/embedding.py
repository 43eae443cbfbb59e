"""The backbone's two ends: a block's tokens to its input, and logits as the drafter knows them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig


@dataclass(frozen=True)
class Embedder:
    """It only reads the target's table, which may be the target's LM head too."""

    config: DrafterConfig
    target: Callable[[Tensor], Tensor]
    target_scale: float
    """What `target` has multiplied its table by."""
    own: Callable[[Tensor], Tensor] | None = None
    mask_vector: Tensor | None = None
    rotation: Tensor | None = None

    def candidates(self, tokens: Tensor) -> Tensor:
        """As the LiLiCorr head reads them."""
        rows = self.target(tokens)
        return rows if self.rotation is None else rows @ self.rotation.T

    def block(self, tokens: Tensor) -> Tensor:
        scale = self.config.input_embedding_scale or self.target_scale
        rows = self.candidates(tokens) if self.own is None else self.own(tokens)
        if (missing := scale / self.target_scale if self.own is None else scale) != 1:
            rows = rows * missing
        if self.mask_vector is None:
            return rows
        is_mask = (tokens == self.config.mask_token_id).unsqueeze(-1)
        return torch.where(is_mask, self.mask_vector * scale, rows)


def scale_of(embedding: Any) -> float:
    """Gemma's embedding modules multiply by the root of the width, in transformers and SGLang."""
    return float(getattr(embedding, "embed_scale", None) or 1)


def scale_logits(logits: Tensor, config: DrafterConfig) -> Tensor:
    if config.output_multiplier != 1:
        logits = logits.float() * config.output_multiplier
    if cap := config.final_logit_softcapping:
        logits = (logits.float() / cap).tanh() * cap
    return logits


def slot_rows(hidden: Tensor, config: DrafterConfig) -> Tensor:
    """The rows of blocks [N, rows, H] that draft a token."""
    return hidden if config.sample_from_anchor else hidden[:, 1:]
