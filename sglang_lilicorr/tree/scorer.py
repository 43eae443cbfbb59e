"""Builds the lattice from the backbone's candidates, with whichever head the drafter has."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.kernels.top_k import TopK
from sglang_lilicorr.model.domino import DominoHead
from sglang_lilicorr.model.head import LiLiCorrHead
from sglang_lilicorr.model.selectors import CandidateSelector, MarkovHead, tokens_before
from sglang_lilicorr.tree.lattice import Lattice, Proposal, coverage_of, from_marginals, from_scores


class Scorer(nn.Module):
    """Holds a drafter's head, if it has one, and scores each candidate given the one before it.

    The heads are LiLiCorr's, DFlash2's candidate selector, DSpark's Markov head and Domino's.
    """

    d2t: Tensor | None
    """For a drafter with a smaller vocabulary, the offset from each of its ids to the target's."""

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
        """Copy the head's weights from a checkpoint's tensors, in which Domino's have no prefix."""
        self.load_state_dict(
            {name: tensors[name.removeprefix("domino.")] for name in self.state_dict()}
        )

    def prepare(self, slots: int, head_tokens: Callable[[Tensor], Tensor]) -> None:
        """Precompute what depends only on the weights, for lattices of up to `slots` slots.

        `head_tokens` embeds tokens for the head. For LiLiCorr, that includes its `token_proj`.
        """
        self._head_tokens = head_tokens
        if self.lilicorr is not None:
            # These are the head's embeddings of slots and ranks, for each depth of a lattice.
            self._places = [self.lilicorr.places(n + 1) for n in range(slots)]

    def refresh(self) -> None:
        """Redo `prepare` after another `load`, in place, since graphs keep reading its tensors."""
        if self.lilicorr is not None:
            for slots, places in enumerate(self._places, 1):
                for old, new in zip(places, self.lilicorr.places(slots), strict=True):
                    old.copy_(new)

    def forward(
        self, best: TopK, slot_hidden: Tensor, last_hidden: Tensor, bonus_tokens: Tensor
    ) -> Proposal:
        """`best` holds the LM head's top candidates for each row of `slot_hidden` [N, S, H]."""
        shape = (*slot_hidden.shape[:2], -1)
        draft_ids = best.tokens.view(shape)
        marginals = (best.logits - best.log_partition).view(shape)
        tokens = draft_ids if self.d2t is None else draft_ids + self.d2t[draft_ids]
        if self.lilicorr is not None:
            places = self._places[tokens.shape[1] - 1]
            embeds = self._head_tokens(tokens.flatten()).unflatten(0, tokens.shape)
            scores = self.lilicorr.score(embeds, marginals, slot_hidden, last_hidden, places)
            return Proposal(from_scores(tokens, marginals, scores), marginals)
        if self.domino is not None:
            chosen, transitions = self.domino(
                tokens, marginals, slot_hidden, bonus_tokens, self._head_tokens
            )
            lattice = Lattice(tokens.gather(2, chosen), transitions + coverage_of(marginals))
            return Proposal(lattice, marginals.gather(2, chosen))
        if self.candidate_selector is not None:
            previous = tokens_before(tokens, bonus_tokens)
            correction = self.candidate_selector(previous, tokens, slot_hidden)
        elif self.markov_head is not None:
            previous = tokens_before(tokens, bonus_tokens)
            correction = self.markov_head(previous, draft_ids)
        else:
            return Proposal(from_marginals(tokens, marginals), marginals)
        scores = marginals.unsqueeze(2) + correction
        return Proposal(from_scores(tokens, marginals, scores), marginals)
