"""One token a node, drawn by SGLang's own sampler as plain decoding draws it at that position."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import (
    Barrier,
    Batch,
    LogitProcessor,
    Ranks,
    Sampler,
    VerifyOutput,
    VerifySlots,
    is_greedy,
)
from sglang_lilicorr.speculative.sampling import dead_ends, penalties, processors
from sglang_lilicorr.speculative.sampling.chunks import chunks
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.growth import Tree

GrammarMasks = Callable[[Tensor], None]


class Sampled(NamedTuple):
    target_tokens: Tensor
    """[N, Q]: after each node, the same on all ranks."""
    is_dead: Tensor | None
    """[N, Q]: the nodes that had no token left, if there can be any."""


def _reads_logits(batch: Batch) -> bool:
    """After the draw."""
    return batch.return_logprob or batch.sampling_info.sampling_mask_batch_indices is not None


class TreeSampler:
    def __init__(self, sampler: Sampler, state: DraftState, ranks: Ranks) -> None:
        self._sampler, self._state, self._ranks = sampler, state, ranks

    def start_grammars(
        self, batch: Batch, tree: Tree, barrier: Barrier | None
    ) -> GrammarMasks | None:
        """Before the verify forward, so that the host walks the tree while the device works."""
        return self._sampler.grammar_masks(batch, tree, barrier) if batch.has_grammar else None

    def sample(
        self,
        batch: Batch,
        slots: VerifySlots,
        tree: Tree,
        verified: VerifyOutput,
        grammars: GrammarMasks | None,
    ) -> Sampled:
        """The logits are processed in place, and survive only if the batch wants logprobs."""
        info, tree, positions = batch.sampling_info, tree.first(slots.width), verified.positions
        flat = verified.logits_output.next_token_logits
        logits = flat.unflatten(0, positions.shape)

        penalties.apply(logits, batch.reqs, tree, slots, self._state)
        if grammars is not None:
            grammars(flat)
        self._sampler.add_bias(batch, logits)
        walked, is_dead = [], None
        if own := self._sampler.processors(batch):
            walked = self._walk(batch, own, logits, positions, tree, slots)
        if grammars is not None or own:
            is_dead = dead_ends.clear(logits, info.temperatures)

        parts = self._draw(batch, logits, positions)
        # Always int64, so that what follows is compiled once.
        tokens = self._ranks.tp_broadcast((torch.cat(parts) if parts[1:] else parts[0]).long())
        for row, node, token in walked:
            tokens[row, node] = token
        return Sampled(tokens, is_dead)

    def add_logprobs(self, batch: Batch, verified: VerifyOutput, accepted: AcceptResult) -> None:
        if _reads_logits(batch):
            self._sampler.add_logprobs(batch, verified.logits_output, accepted)

    def _draw(self, batch: Batch, logits: Tensor, positions: Tensor) -> list[Tensor]:
        if is_greedy(batch):
            return [self._sampler.draw(batch, slice(None), logits, positions)]
        spared = torch.clone if _reads_logits(batch) else lambda own: own
        return [
            self._sampler.draw(batch, some, spared(logits[some]), positions[some])
            for some in chunks(logits)
        ]

    def _walk(
        self,
        batch: Batch,
        own: Mapping[int, LogitProcessor],
        logits: Tensor,
        positions: Tensor,
        tree: Tree,
        slots: VerifySlots,
    ) -> list[tuple[int, int, int]]:
        def draw(row: int, node: int) -> int:
            one = slice(row, row + 1), slice(node, node + 1)
            token = self._sampler.draw(batch, one[0], logits[one].clone(), positions[one])
            return int(self._ranks.tp_broadcast(token))

        return processors.walk(
            batch, own, logits, tree, slots, self._state, draw, self._sampler.note_failure
        )
