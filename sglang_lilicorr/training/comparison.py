"""Measures what the head adds: it is set between the backbone's marginals and a perfect head."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.processes import sum_over_processes
from sglang_lilicorr.tree.growth import grow_torch, max_width
from sglang_lilicorr.tree.lattice import Proposal, from_marginals, from_scores, lattice_for
from sglang_lilicorr.tree.replay import accepted_along, count_verifies

TREE_WIDTH = 16
_BLOCKS_PER_FORWARD = 64


class Comparison(NamedTuple):
    """Holds the tokens per verify of several ways to choose among the same candidates."""

    marginals_chain: float
    marginals_tree: float
    head_chain: float
    head_tree: float
    perfect: float
    """A perfect head takes the true token whenever it is a candidate, so it needs no tree."""

    def table(self) -> str:
        rows = (
            ("The backbone's marginals", self.marginals_chain, self.marginals_tree),
            ("The head", self.head_chain, self.head_tree),
            ("A perfect head", self.perfect, self.perfect),
        )
        header = f"{'Tokens per verify':26}{'Chain':>6}  Tree of {TREE_WIDTH}"
        lines = (f"{name:26}{chain:6.3f}{tree:12.3f}" for name, chain, tree in rows)
        return "\n".join([header, *lines])


@torch.no_grad()
def compare(drafter: Drafter, answers: Iterable[Answer]) -> Comparison:
    """Replay stored answers. Under torchrun, each process brings its share of them."""
    tokens = 0
    verifies: Counter[str] = Counter()
    for answer in answers:
        tokens += len(answer.tokens) - answer.start - 1
        by_way = zip(*_accepted_lengths(drafter, answer), strict=True)
        for name, lengths in zip(Comparison._fields, by_way, strict=True):
            verifies[name] += count_verifies(torch.cat(lengths))
    all_tokens, *counts = sum_over_processes(tokens, *(verifies[n] for n in Comparison._fields))
    return Comparison(*(all_tokens / count for count in counts))


def _accepted_lengths(drafter: Drafter, answer: Answer) -> Iterator[list[Tensor]]:
    """For each batch of an answer's anchors, yield the accepted lengths in `Comparison`'s order."""
    slots = drafter.config.num_slots
    text = answer.tokens.to(drafter.tap_scale.device)
    context = drafter.context(answer.aux_hidden, answer.positions)
    all_anchors = torch.arange(answer.start, len(text) - 1, device=text.device)
    for anchors in all_anchors.split(_BLOCKS_PER_FORWARD):
        draft = drafter([context], [anchors], text[anchors], slots)
        lengths = []
        for lattice in (
            from_marginals(draft.tokens, draft.marginals),
            from_scores(draft.tokens, draft.marginals, draft.scores),
        ):
            for width, fanout in ((slots + 1, 1), (TREE_WIDTH, drafter.config.topk)):
                served = lattice_for(Proposal(lattice, draft.marginals), fanout)
                width = min(width, max_width(slots, fanout))
                tree = grow_torch(text[anchors], served, width, fanout)
                lengths.append(accepted_along(text, anchors, tree))
        true_tokens = F.pad(text, (0, slots), value=-1).unfold(0, slots, 1)[anchors + 1]
        is_candidate = (draft.tokens == true_tokens.unsqueeze(-1)).any(-1)
        yield [*lengths, is_candidate.cumprod(-1).sum(-1)]
