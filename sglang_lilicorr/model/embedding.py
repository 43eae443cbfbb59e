"""Embeds a block's tokens for the backbone, and scales the logits that come out of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig


@dataclass(frozen=True)
class Embedder:
    """Embeds tokens as the drafter saw them in training.

    It never changes the target's embedding table, which may be the target's LM head too.
    """

    config: DrafterConfig
    target: Callable[[Tensor], Tensor]
    target_scale: float
    """The factor that `target` has already applied to its table's rows."""
    drafter_table: Callable[[Tensor], Tensor] | None = None
    """The drafter's own table, if its checkpoint has one."""
    mask_vector: Tensor | None = None
    """A learned embedding that takes the place of the mask token's."""
    rotation: Tensor | None = None
    """Turns the embeddings of a rotated target (QuaRot) back into the drafter's basis."""

    def candidates(self, tokens: Tensor) -> Tensor:
        """Embed candidates for the head, which always reads the target's table."""
        rows = self.target(tokens)
        return rows if self.rotation is None else rows @ self.rotation.T

    def block(self, tokens: Tensor) -> Tensor:
        """Embed the bonus token and the masks for the backbone."""
        scale = self.config.input_embedding_scale or self.target_scale
        if self.drafter_table is None:
            rows = self.candidates(tokens)
            missing_scale = scale / self.target_scale
        else:
            rows = self.drafter_table(tokens)
            missing_scale = scale
        if missing_scale != 1:
            rows = rows * missing_scale
        if self.mask_vector is None:
            return rows
        is_mask = (tokens == self.config.mask_token_id).unsqueeze(-1)
        return torch.where(is_mask, self.mask_vector * scale, rows)


def scale_of(embedding: object) -> float:
    """Return the factor that an embedding module applies. Gemma's is the root of its width."""
    return float(getattr(embedding, "embed_scale", None) or 1)


def scale_logits(logits: Tensor, config: DrafterConfig) -> Tensor:
    """Apply the multiplier and the soft cap that the drafter was trained with."""
    if config.output_multiplier != 1:
        logits = logits.float() * config.output_multiplier
    if cap := config.final_logit_softcapping:
        logits = (logits.float() / cap).tanh() * cap
    return logits


def slot_rows(hidden: Tensor, config: DrafterConfig) -> Tensor:
    """Return the rows of blocks [N, rows, H] that draft a token."""
    return hidden if config.sample_from_anchor else hidden[:, 1:]
