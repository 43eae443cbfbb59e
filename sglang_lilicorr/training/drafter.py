"""The trainable drafter: backbone and head over the target's frozen embedding and LM head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.tensors import HEAD_PREFIX, MASK_VECTOR
from sglang_lilicorr.drafting.lattice import Lattice, from_scores
from sglang_lilicorr.model.backbone import Backbone, Context
from sglang_lilicorr.model.embedding import Embedder, scale_of
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.target.model import Target
from sglang_lilicorr.training.shortlist import Shortlist

_OWN_EMBEDDING, _OWN_LM_HEAD = "embed_tokens.weight", "lm_head.weight"


class Draft(NamedTuple):
    log_probs: Tensor  # [N, S, V], or [N, S, V'] over a shortlist
    tokens: Tensor  # [N, S, K]: the candidates
    marginals: Tensor  # [N, S, K]: their log-probabilities
    scores: Tensor  # [N, S, K, K]


class Drafter(nn.Module):
    tap_scale: Tensor
    """Evens out the aux hidden states' channels. Stored by this name, and exported inside `fc`."""

    def __init__(
        self, config: DrafterConfig, target: Target, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        """`tensors`, under their public names, may lack the head and the convolutions."""
        super().__init__()
        self.config = config
        self.backbone = Backbone(config, *rope_of(config))
        self.head = LiLiCorrHead(config)
        self.register_buffer("tap_scale", torch.ones(self.backbone.fc.in_features))
        for name, parameter in self.backbone.named_parameters():
            if name.endswith("kernel_projection.weight"):  # New convolutions change nothing.
                nn.init.zeros_(parameter)
        tensors = tensors or {}
        with torch.no_grad():
            for name, parameter in self.public_parameters().items():
                parameter.copy_(tensors.get(name, parameter))
        self.to(target.device)
        # Frozen, so they are kept out of the module's parameters and its state.
        self._own = {
            name: tensors[name].to(target.device, target.model.dtype)
            for name in (_OWN_EMBEDDING, _OWN_LM_HEAD, MASK_VECTOR)
            if name in tensors
        }
        self._embedder = embedder_of(config, target, self._own)
        lm_head = target.model.get_output_embeddings().weight
        self._lm_head: Tensor = self._own.get(_OWN_LM_HEAD, lm_head).detach()

    def public_parameters(self) -> dict[str, nn.Parameter]:
        head = {HEAD_PREFIX + name: value for name, value in self.head.named_parameters()}
        return dict(self.backbone.named_parameters()) | head

    def public_tensors(self) -> dict[str, Tensor]:
        folded = {"fc.weight": self.backbone.fc.weight * self.tap_scale}
        return {**self.public_parameters(), **self._own, **folded}

    def context(self, aux_hidden: Tensor, positions: Tensor | None = None) -> Context:
        device = self.tap_scale.device
        positions = torch.arange(len(aux_hidden)) if positions is None else positions
        return self.backbone.context(aux_hidden.to(device) * self.tap_scale, positions.to(device))

    def forward(
        self,
        contexts: Sequence[Context],
        anchors: Sequence[Tensor],
        bonus_tokens: Tensor,
        slots: int,
        shortlist: Shortlist | None = None,
    ) -> Draft:
        """Draft after each bonus token [N]. `anchors[i]` are their positions in sequence i."""
        block = F.pad(bonus_tokens[:, None], (0, slots), value=self.config.mask_token_id)
        embeds = self._embedder.block(block)
        pairs = list(zip(contexts, anchors, strict=True))
        starts = [context.positions[at - 1] + 1 for context, at in pairs]
        hidden = self.backbone(embeds.float(), contexts, starts)[:, 1:].contiguous()

        topk = self.head.config.candidate_topk
        if shortlist is None:
            logits = F.linear(hidden.to(self._lm_head.dtype), self._lm_head)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            marginals, tokens = log_probs.topk(topk)
        else:
            weights = shortlist.log_weights
            logits = F.linear(hidden, self._lm_head[shortlist.tokens].float(), weights)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            places = (log_probs.detach() - weights).topk(topk).indices
            marginals = log_probs.gather(-1, places) - weights[places]
            tokens = shortlist.tokens[places]
        last_rows = torch.cat([context.rows[at - 1] for context, at in pairs])
        scores = self.head(self._embedder.candidates(tokens).float(), marginals, hidden, last_rows)
        return Draft(log_probs, tokens, marginals, scores)


@torch.no_grad()
def training_lattice(
    drafter: Drafter, target: Target, tokens: Sequence[int], anchor: int
) -> Lattice:
    """The lattice [1, S, K] of the block that starts at `tokens[anchor]`, as training sees it."""
    ids = torch.tensor(tokens, device=target.device)
    _, aux_hidden, _ = target.forward(ids[None], drafter.config.target_layer_ids)
    at = torch.tensor([anchor], device=target.device)
    draft = drafter([drafter.context(aux_hidden[0])], [at], ids[at], drafter.config.num_slots)
    return from_scores(draft.tokens, draft.marginals, draft.scores)


def embedder_of(
    config: DrafterConfig,
    target: Target,
    tensors: Mapping[str, Tensor],
    rotation: Tensor | None = None,
) -> Embedder:
    shared = target.model.get_input_embeddings()
    table, mask_vector, rotation = (
        None if tensor is None else tensor.to(shared.weight)
        for tensor in (tensors.get(_OWN_EMBEDDING), tensors.get(MASK_VECTOR), rotation)
    )
    own = None if table is None else nn.Embedding.from_pretrained(table)
    return Embedder(config, shared, scale_of(shared), own, mask_vector, rotation)


def rope_of(config: DrafterConfig) -> tuple[Tensor, float]:
    scaling = config.rope_scaling or {"rope_type": "default"}
    rotary = Qwen3RotaryEmbedding(
        Qwen3Config(
            head_dim=config.rotary_dim or config.head_dim,
            max_position_embeddings=config.max_position_embeddings,
            rope_parameters={**scaling, "rope_theta": config.rope_theta},
        )
    )
    return rotary.inv_freq, rotary.attention_scaling
