"""The trainable drafter: backbone and head over the target's frozen embedding and LM head."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.tensors import HEAD_PREFIX, MASK_VECTOR
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.shared_weights import SharedWeights
from sglang_lilicorr.model.attention import Context
from sglang_lilicorr.model.backbone import Backbone
from sglang_lilicorr.model.domino import DominoHead
from sglang_lilicorr.model.embedding import Embedder, scale_logits, scale_of, slot_rows
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.model.selectors import CandidateSelector, MarkovHead, tokens_before
from sglang_lilicorr.training.shortlist import Shortlist
from sglang_lilicorr.tree.lattice import Lattice, from_scores

_OWN_EMBEDDING, _OWN_LM_HEAD = "embed_tokens.weight", "lm_head.weight"
_HEADS: dict[str, tuple[str, Callable[[DrafterConfig], nn.Module]]] = {
    "LiLiCorr": (HEAD_PREFIX, LiLiCorrHead),
    "DFlash2": ("candidate_selector.", CandidateSelector),
    "DSpark": ("markov_head.", MarkovHead),
    "Domino": ("", DominoHead),
}


class Draft(NamedTuple):
    log_probs: Tensor  # [N, S, V], or [N, S, V'] over a shortlist
    tokens: Tensor  # [N, S, K]: the candidates
    marginals: Tensor  # [N, S, K]: their log-probabilities
    scores: Tensor  # [N, S, K, K]


class Drafter(nn.Module):
    """Of any kind that we serve."""

    tap_scale: Tensor
    """Evens out the aux hidden states' channels. Stored by this name, and exported inside `fc`."""

    def __init__(
        self,
        config: DrafterConfig,
        target: SharedWeights,
        tensors: Mapping[str, Tensor] | None = None,
        rotation: Tensor | None = None,
    ) -> None:
        """`tensors`, under their public names, may lack the head and the convolutions."""
        super().__init__()
        self.config = config
        self.backbone = Backbone(config, *rope_of(config))
        self._prefix, kind = _HEADS.get(config.kind, ("", nn.Identity))
        self.head = kind(config)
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
            name: tensor.to(target.lm_head) if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
            if is_frozen(name)
        }
        self._embedder = embedder_of(config, target, self._own, rotation)
        self._lm_head: Tensor = self._own.get(_OWN_LM_HEAD, target.lm_head).detach()
        rows = torch.arange(config.logits_size)
        self._tokens = (rows + tensors.get("d2t", 0)).to(target.device)
        self.columns = torch.full((config.vocab_size,), -1, device=target.device)
        """Each token's row of the LM head, or -1."""
        self.columns[self._tokens] = rows.to(target.device)

    def public_parameters(self) -> dict[str, nn.Parameter]:
        head = {self._prefix + name: value for name, value in self.head.named_parameters()}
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
        config = self.config
        masks = slots - config.sample_from_anchor
        block = F.pad(bonus_tokens[:, None], (0, masks), value=config.mask_token_id)
        embeds = self._embedder.block(block)
        pairs = list(zip(contexts, anchors, strict=True))
        starts = [context.positions[at - 1] + 1 for context, at in pairs]
        hidden = slot_rows(self.backbone(embeds.float(), contexts, starts), config).contiguous()

        if shortlist is None:
            logits = scale_logits(F.linear(hidden.to(self._lm_head.dtype), self._lm_head), config)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            marginals, rows = log_probs.topk(config.pool)
        else:
            weights, words = shortlist.log_weights, self._lm_head[shortlist.tokens].float()
            logits = scale_logits(F.linear(hidden, words), config) + weights
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            places = (log_probs.detach() - weights).topk(min(config.pool, len(weights))).indices
            marginals = log_probs.gather(-1, places) - weights[places]
            rows = shortlist.tokens[places]
        tokens = self._tokens[rows]
        scores = marginals.unsqueeze(2).expand(-1, -1, config.topk, -1)
        if isinstance(self.head, LiLiCorrHead):
            last_rows = torch.cat([context.rows[at - 1] for context, at in pairs])
            candidates = self._embedder.candidates(tokens).float()
            scores = self.head(candidates, marginals, hidden, last_rows)
        elif isinstance(self.head, CandidateSelector):
            scores = scores + self.head(tokens_before(tokens, bonus_tokens), tokens, hidden)
        elif isinstance(self.head, MarkovHead):
            scores = scores + self.head(tokens_before(tokens, bonus_tokens), rows)
        elif isinstance(self.head, DominoHead):
            embed = self._embedder.candidates
            places, scores = self.head(tokens, marginals, hidden, bonus_tokens, embed)
            tokens, marginals = tokens.gather(2, places), marginals.gather(2, places)
        return Draft(log_probs, tokens, marginals, scores)


def is_frozen(name: str) -> bool:
    """Whether no training changes this tensor."""
    own = (_OWN_EMBEDDING, _OWN_LM_HEAD, MASK_VECTOR, "d2t")
    return name in own or name.startswith("confidence_head.")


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
    target: SharedWeights,
    tensors: Mapping[str, Tensor],
    rotation: Tensor | None = None,
) -> Embedder:
    shared = target.embedding
    table, mask_vector, rotation = (
        None if tensor is None else tensor.to(target.lm_head)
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
