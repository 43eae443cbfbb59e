"""Every kind of drafter's candidates as a lattice."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.kernels.top_k import TopK
from sglang_lilicorr.model.domino import DominoHead
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.model.selectors import CandidateSelector, MarkovHead, tokens_before
from sglang_lilicorr.tree.lattice import Lattice, coverage_of, from_marginals, from_scores


class Scorer(nn.Module):
    d2t: Tensor | None

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.lilicorr = LiLiCorrHead(config) if config.head else None
        self.candidate_selector = CandidateSelector(config) if config.selector_rank else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.domino = DominoHead(config) if config.gru_hidden_dim else None
        size = config.draft_vocab_size
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long) if size else None)
        self.requires_grad_(False)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.load_state_dict(
            {name: tensors[name.removeprefix("domino.")] for name in self.state_dict()}
        )

    def prepare(self, slots: int, head_tokens: Callable[[Tensor], Tensor]) -> None:
        """`head_tokens` embeds tokens for the head, through LiLiCorr's `token_proj`."""
        self._head_tokens = head_tokens
        if self.lilicorr is not None:
            self._places = [self.lilicorr.places(n + 1) for n in range(slots)]

    def refresh(self) -> None:
        """After another `load`. A graph keeps reading what `prepare` made."""
        if self.lilicorr is not None:
            for slots, places in enumerate(self._places, 1):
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
            places = self._places[tokens.shape[1] - 1]
            embeds = self._head_tokens(tokens.flatten()).unflatten(0, tokens.shape)
            scores = self.lilicorr.score(embeds, marginals, slot_hidden, last_hidden, places)
            return from_scores(tokens, marginals, scores)
        if self.domino is not None:
            places, steps = self.domino(
                tokens, marginals, slot_hidden, bonus_tokens, self._head_tokens
            )
            return Lattice(tokens.gather(2, places), steps + coverage_of(marginals))
        if self.candidate_selector is not None:
            bonus = self.candidate_selector(
                tokens_before(tokens, bonus_tokens), tokens, slot_hidden
            )
        elif self.markov_head is not None:
            bonus = self.markov_head(tokens_before(tokens, bonus_tokens), rows)
        else:
            return from_marginals(tokens, marginals)
        return from_scores(tokens, marginals, marginals.unsqueeze(2) + bonus)
