"""The served drafter: SGLang's DFlash backbone layers, with our head and our strict loader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.distributed.communication_op import tensor_model_parallel_all_gather
from sglang.srt.layers.logits_processor import should_apply_lm_head_quant_method
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.models.dflash import DFlashDraftModel
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import get_spec
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.load import canonical_tensors, read_config
from sglang_lilicorr.checkpoint.parse import SERVED_ARCHITECTURE
from sglang_lilicorr.drafting.lattice import Lattice, from_marginals, from_scores
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.kernels.top_k import TopK, top_k
from sglang_lilicorr.model.head import LiLiCorrHead

_TOKENS_AT_ONCE = 8192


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

    @torch.no_grad()
    def prepare_head(self, slots: int) -> None:
        """Compute once what the head would compute in every step."""
        embedding, projection = self._borrowed["embedding"], self.lilicorr.token_proj
        self._places = self.lilicorr.places(slots)
        if isinstance(projection, nn.Linear):
            ids = torch.arange(self.drafter_config.vocab_size, device=projection.weight.device)
            table = projection.weight.new_empty(len(ids), projection.out_features)
            for some in ids.split(_TOKENS_AT_ONCE):
                table[some] = projection(embedding(some))
            embedding = nn.Embedding.from_pretrained(table)
        self._borrowed["head_tokens"] = embedding

    def lattice(self, slot_hidden: Tensor, anchors: Tensor) -> Lattice:
        shape = (*slot_hidden.shape[:2], self.lilicorr.config.candidate_topk)
        ids, logits, log_partition = self._candidates(slot_hidden.flatten(0, 1), shape[-1])
        marginals = (logits - log_partition).view(shape)
        if "head_tokens" not in self._borrowed:
            return from_marginals(ids.view(shape), marginals)
        tokens = self._borrowed["head_tokens"](ids.flatten()).unflatten(0, shape)
        scores = self.lilicorr.score(tokens, marginals, slot_hidden, anchors, self._places)
        return from_scores(ids.view(shape), marginals, scores)

    def _candidates(self, hidden: Tensor, k: int) -> TopK:
        """Each rank finds the best of its share of the vocabulary, and only those are gathered."""
        lm_head: Any = self._borrowed["lm_head"]
        method, shard = lm_head.quant_method, lm_head.shard_indices
        if should_apply_lm_head_quant_method(lm_head, method):
            logits = method.apply(lm_head, hidden, None)
        else:
            logits = F.linear(hidden.to(lm_head.weight.dtype), lm_head.weight)
        best = top_k(logits[:, : shard.num_org_elements], k)
        if lm_head.tp_size == 1:
            return best
        best = best._replace(tokens=best.tokens + shard.org_vocab_start_index)
        tokens, logits, log_partitions = map(tensor_model_parallel_all_gather, best)
        logits, places = logits.topk(k)
        return TopK(tokens.gather(1, places), logits, log_partitions.logsumexp(1, keepdim=True))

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
