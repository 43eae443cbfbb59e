"""Any kind of drafter in plain torch, computing what the server computes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.hf_target.shared_weights import SharedWeights
from sglang_lilicorr.kernels.top_k import top_k_torch
from sglang_lilicorr.model.backbone import Backbone
from sglang_lilicorr.model.embedding import scale_logits, slot_rows
from sglang_lilicorr.training.drafter import embedder_of, rope_of
from sglang_lilicorr.tree.lattice import Lattice
from sglang_lilicorr.tree.scorer import Scorer

_BLOCKS_AT_ONCE = 32
_FLOOR = -12.0


class Drafts(NamedTuple):
    """A block after each of some anchor positions of one text."""

    anchors: Tensor
    """[N]: their positions."""
    lattice: Lattice
    truth: Tensor
    """[N, S]: what the target wrote next; -1 past the end."""
    log_probs: Tensor
    """[N, S]: the backbone's, of `truth`; floored, and 0 past the end."""


class OfflineDrafter:
    def __init__(self, fitted: Fitted, target: SharedWeights) -> None:
        self.config, tensors, rotation = fitted
        with torch.device("meta"):
            self._backbone = Backbone(self.config, torch.empty(0))
        weights = {name: tensors[name].float() for name in self._backbone.state_dict()}
        self._backbone.load_state_dict(weights, assign=True)
        self._backbone.set_rope(*rope_of(self.config))
        self._backbone.to(target.device)
        self._embedder = embedder_of(self.config, target, tensors, rotation)
        shared = target.lm_head
        self._lm_head = tensors.get("lm_head.weight", shared).to(shared)
        self._lm_head = self._lm_head[: self.config.draftable_rows]
        self._scorer = Scorer(self.config).to(target.device)
        self._scorer.load(tensors)
        self._scorer.prepare(self.config.num_slots, self._head_tokens)
        # Each token's row of the LM head, or -1; the last entry is for the token -1.
        rows = torch.arange(self.config.draftable_rows)
        row_of = torch.full((self.config.vocab_size + 1,), -1)
        self._row_of = row_of.index_put((rows + tensors.get("d2t", 0),), rows).to(target.device)

    def _head_tokens(self, tokens: Tensor) -> Tensor:
        embeds, head = self._embedder.candidates(tokens).float(), self._scorer.lilicorr
        return embeds if head is None else head.token_proj(embeds)

    @torch.no_grad()
    def draft(self, text: Text, every: int = 1, slots: int | None = None) -> Drafts:
        """The block is always whole, but only its first `slots` pay for the LM head."""
        config, tokens = self.config, text.tokens
        aux_hidden = torch.cat([text.streams[layer] for layer in config.target_layer_ids], dim=-1)
        context = self._backbone.context(
            aux_hidden, torch.arange(len(aux_hidden), device=tokens.device)
        )
        anchors = torch.arange(text.start, len(tokens) - 1, every, device=tokens.device)
        ahead = anchors[:, None] + 1 + torch.arange(config.num_slots, device=tokens.device)
        truth = F.pad(tokens, (0, config.num_slots), value=-1)[ahead[:, :slots]]
        masks, parts = config.num_slots - config.sample_from_anchor, []
        for some, true in zip(*(x.split(_BLOCKS_AT_ONCE) for x in (anchors, truth)), strict=True):
            block = F.pad(tokens[some, None], (0, masks), value=config.mask_token_id)
            embeds = self._embedder.block(block).float()
            hidden = slot_rows(self._backbone(embeds, [context], [some]), config)[:, :slots]
            logits = F.linear(hidden.flatten(0, 1).to(self._lm_head), self._lm_head)
            logits = scale_logits(logits, config)
            best = top_k_torch(logits, config.pool)
            lattice = self._scorer(best, hidden, context.rows[some - 1], tokens[some])
            rows = self._row_of[true.flatten(), None]
            log_probs = (logits.gather(1, rows.clamp(min=0)) - best.log_partition).clamp(min=_FLOOR)
            parts.append((*lattice, (log_probs * (rows >= 0)).view_as(true)))
        *columns, log_probs = map(torch.cat, zip(*parts, strict=True))
        return Drafts(anchors, Lattice(*columns), truth, log_probs)
