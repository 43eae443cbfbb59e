"""One token a node, drawn by SGLang's own sampler as plain decoding draws it at that position."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

from sglang_lilicorr.drafting.chunks import chunks
from sglang_lilicorr.drafting.rejection import Proposal, reject_or_keep, softmax_within
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.host.v0_5 import ranks
from sglang_lilicorr.host.v0_5.sampling import dead_ends, seeds
from sglang_lilicorr.host.v0_5.sampling.grammar import Barrier, Grammars
from sglang_lilicorr.host.v0_5.target_runner import Verdict
from sglang_lilicorr.kernels.filters import Filters
from sglang_lilicorr.speculative.sampling import penalties, processors
from sglang_lilicorr.speculative.slots import Window
from sglang_lilicorr.speculative.state import DraftMemory

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps")


def allows_rejection(batch: Any) -> bool:
    """Rejection would change a seeded text, and SGLang's samplers disagree about min-p."""
    info = batch.sampling_info
    if info.is_any_greedy or info.need_min_p_sampling or info.has_custom_logit_processor:
        return False
    return all(seeds.seed_of(req) is None for req in batch.reqs)


def prepare_prefill(batch: Any) -> None:
    """SGLang draws the first token itself. It restores `sampling_info` after each forward."""
    batch.sampling_info = seeds.with_seeds(batch.sampling_info, batch.reqs, 1, spares_probs=True)
    penalties.resume(batch.sampling_info, batch.reqs)


class Picker:
    """The draws of one step. It is made before the verify forward."""

    def __init__(
        self, batch: Any, window: Window, tree: Tree, memory: DraftMemory, barrier: Barrier | None
    ) -> None:
        self._batch, self._window, self._memory = batch, window, memory
        self._tree = tree.first(window.width)
        self._grammars = Grammars(batch, self._tree, barrier) if batch.has_grammar else None
        self.is_dead: Tensor | None = None
        """[N, Q], after `pick`: the nodes that had no token left, if there can be any."""

    def pick(self, sampler: Any, verdict: Verdict, proposal: Proposal | None) -> Tensor:
        """[N, Q]: the target's token after each node, the same on all ranks.

        The logits are processed in place, and survive only if the batch wants logprobs.
        """
        batch, info = self._batch, self._batch.sampling_info
        flat, positions = verdict.output.next_token_logits, verdict.positions
        logits = flat.unflatten(0, positions.shape)
        context = self._tree, self._window, self._memory
        penalties.apply(logits, batch.reqs, *context)
        if self._grammars is not None:
            self._grammars.apply(flat)
        if info.logit_bias is not None:
            logits.add_(info.logit_bias.unsqueeze(1))
        if proposal is not None:
            if self._grammars:
                self.is_dead = dead_ends.clear(logits, info.temperatures)
            sampler._preprocess_logits(flat, info)
            parts = [self._reject_or_keep(logits, proposal, some) for some in chunks(logits)]
            return ranks.agree(_joined(parts))

        def draw_one(row: int, node: int) -> int:
            one = slice(row, row + 1), slice(node, node + 1)
            token = self._draw(sampler, logits[one].clone(), positions[one], one[0])
            return int(ranks.agree(token))

        def draw(some: slice) -> Tensor:
            is_spared = batch.return_logprob and not info.is_all_greedy
            own = logits[some].clone() if is_spared else logits[some]
            return self._draw(sampler, own, positions[some], some)

        has_processors = info.has_custom_logit_processor
        walked = processors.walk(batch, logits, *context, draw_one) if has_processors else []
        if self._grammars or has_processors:
            self.is_dead = dead_ends.clear(logits, info.temperatures)
        runs = [slice(None)] if info.is_all_greedy else chunks(logits)
        picks = ranks.agree(_joined([*map(draw, runs)]))
        for row, node, token in walked:
            picks[row, node] = token
        return picks

    def _draw(self, sampler: Any, logits: Tensor, positions: Tensor, rows: slice) -> Tensor:
        """For `logits` [n, q, V] of the requests `rows`. A sampler overwrites them."""
        info, width = self._batch.sampling_info, positions.shape[1]
        if info.has_custom_logit_processor or info.grammars:
            info = dataclasses.replace(info, has_custom_logit_processor=False, grammars=None)
        if not info.is_all_greedy:
            fields = {n: getattr(info, n)[rows].repeat_interleave(width, 0) for n in _PER_REQUEST}
            info = dataclasses.replace(info, **fields)
            info = seeds.with_seeds(info, self._batch.reqs[rows], width, spares_probs=False)
        picks = sampler(
            LogitsProcessorOutput(next_token_logits=logits.flatten(0, 1)),
            info,
            return_logprob=False,
            top_logprobs_nums=None,
            token_ids_logprobs=None,
            positions=positions.flatten(),
        )
        return picks.view(positions.shape)

    def _reject_or_keep(self, logits: Tensor, proposal: Proposal, rows: slice) -> Tensor:
        info, filters = self._batch.sampling_info, None
        if info.need_top_k_sampling or info.need_top_p_sampling:
            filters = Filters(info.top_ks[rows], info.top_ps[rows], info.min_ps[rows])
        probs = softmax_within(logits[rows], info.temperatures[rows], filters)
        own = Proposal(*(part[rows] for part in proposal))
        return reject_or_keep(probs, self._tree.tokens[rows], own)


def _joined(parts: list[Tensor]) -> Tensor:
    """Always int64, so that what follows is compiled once."""
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).long()
