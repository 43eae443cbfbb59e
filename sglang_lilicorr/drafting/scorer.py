"""Every kind of drafter's candidates as a lattice."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.drafting.lattice import Lattice, from_marginals, from_scores
from sglang_lilicorr.kernels.top_k import TopK
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.model.selectors import CandidateSelector, MarkovHead, tokens_before


class Scorer(nn.Module):
    """Its tensors have their public names."""

    d2t: Tensor | None

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.lilicorr = LiLiCorrHead(config) if config.head else None
        self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        size = config.draft_vocab_size
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long) if size else None)
        self.requires_grad_(False)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.load_state_dict({name: tensors[name] for name in self.state_dict()})

    def prepare(self, slots: int, head_tokens: Callable[[Tensor], Tensor]) -> None:
        """`head_tokens` embeds tokens for the LiLiCorr head, through its `token_proj`."""
        if self.lilicorr is not None:
            self._prepared = [self.lilicorr.places(n + 1) for n in range(slots)], head_tokens

    def refresh(self) -> None:
        """After another `load`. A graph keeps reading what `prepare` made."""
        if self.lilicorr is not None:
            for slots, places in enumerate(self._prepared[0], 1):
                for old, new in zip(places, self.lilicorr.places(slots), strict=True):
                    old.copy_(new)

    def forward(
        self, best: TopK, slot_hidden: Tensor, last_hidden: Tensor, bonus_tokens: Tensor
    ) -> Lattice:
        """`best` has a row for each of `slot_hidden` [N, S, H]."""
        shape = (*slot_hidden.shape[:2], -1)
        rows, marginals = best.tokens.view(shape), (best.logits - best.log_partition).view(shape)
        tokens = rows if self.d2t is None else rows + self.d2t[rows]
        if self.lilicorr is not None:
            by_slots, head_tokens = self._prepared
            places = by_slots[tokens.shape[1] - 1]
            embeds = head_tokens(tokens.flatten()).unflatten(0, tokens.shape)
            scores = self.lilicorr.score(embeds, marginals, slot_hidden, last_hidden, places)
            return from_scores(tokens, marginals, scores)
        if self.candidate_selector is not None:
            bonus = self.candidate_selector(
                tokens_before(tokens, bonus_tokens), tokens, slot_hidden
            )
        elif self.markov_head is not None:
            bonus = self.markov_head(tokens_before(tokens, bonus_tokens), rows)
        else:
            return from_marginals(tokens, marginals)
        return from_scores(tokens, marginals, marginals.unsqueeze(2) + bonus)
