"""The served drafter: SGLang's DFlash backbone layers, with our head and our strict loader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.models.dflash import DFlashDraftModel, candidate_topk
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import get_spec
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.load import canonical_tensors, read_config
from sglang_lilicorr.checkpoint.parse import SERVED_ARCHITECTURE
from sglang_lilicorr.drafting.lattice import Lattice, from_scores
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.model.head import LiLiCorrHead


class LiLiCorrTreeDraftModel(DFlashDraftModel):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        self._folder = Path(get_spec().speculative_draft_model_path)
        self.drafter_config = drafter = read_config(self._folder)
        self.lilicorr = LiLiCorrHead(drafter).requires_grad_(False)
        table = (drafter.vocab_size, drafter.hidden_size)
        self.embed_tokens = VocabParallelEmbedding(*table) if drafter.has_embed_tokens else None
        self.lm_head = ParallelLMHead(*table) if drafter.has_own_lm_head else None
        # In a plain dict, so that the target's modules do not become ours.
        self._borrowed: dict[str, nn.Module] = {}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        tensors = canonical_tensors(weights, self.drafter_config, str(self._folder))
        super().load_weights(tensors.items())

    def borrow_from(self, target: Any) -> None:
        lm_head = self.lm_head or getattr(target, "lm_head", None)
        if lm_head is None:
            raise LiLiCorrError(
                f"{type(target).__name__} has no `lm_head` that the drafter could share. "
                "Use a drafter with `has_own_lm_head`."
            )
        self._borrowed = {"embedding": target.get_input_embeddings(), "lm_head": lm_head}

    def forward_embed(self, input_ids: Tensor) -> Tensor:
        """With this method present, SGLang embeds the block inside the graph."""
        return self._borrowed["embedding"](input_ids)

    def lattice(self, slot_hidden: Tensor, anchors: Tensor) -> Lattice:
        shape = (*slot_hidden.shape[:2], self.lilicorr.config.candidate_topk)
        ids, logits, log_partition = candidate_topk(
            slot_hidden.flatten(0, 1), self._borrowed["lm_head"], shape[-1], with_partition=True
        )
        marginals = (logits.float() - log_partition.unsqueeze(-1)).view(shape)
        embeds = self._borrowed["embedding"](ids.flatten()).unflatten(0, shape)
        scores = self.lilicorr(embeds, marginals, slot_hidden, anchors)
        return from_scores(ids.view(shape), marginals, scores)

    @torch.no_grad()
    def write_context(self, taps: Tensor, positions: Tensor, slots: Tensor, pool: Any) -> Tensor:
        """Store the keys and values of the target's tapped states; return their context rows."""
        context = self.project_target_hidden(taps)
        for layer in self.layers:
            attention = layer.self_attn
            keys, values = attention.kv_proj_only(context)
            keys = attention.apply_k_rope(positions, attention.apply_k_norm(keys))
            heads = (-1, attention.num_kv_heads, attention.head_dim)
            pool.set_kv_buffer(
                attention.attn,
                KVWriteLoc(slots, physical=True),
                keys.view(heads),
                values.view(heads),
                attention.attn.k_scale,
                attention.attn.v_scale,
            )
        return context


def register() -> None:
    ModelRegistry.models[SERVED_ARCHITECTURE] = LiLiCorrTreeDraftModel
