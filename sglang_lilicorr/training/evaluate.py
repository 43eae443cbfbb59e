"""Measures the greedy chain's tokens per verify on stored answers, without a server."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.training.drafter import Draft, Drafter


@torch.no_grad()
def replay(drafter: Drafter, answers: Iterable[Answer]) -> tuple[int, int]:
    """Count the tokens after each answer's first, and the verifies that a server would need."""
    device = drafter.tap_scale.device
    contexts = []
    texts = []
    anchors = []
    # Each answer is projected as it is read, since all their aux hidden states may not fit memory.
    for answer in answers:
        contexts.append(drafter.context(answer.aux_hidden, answer.positions))
        texts.append(answer.tokens.tolist())
        anchors.append(answer.start)
    tokens = sum(len(text) - start - 1 for text, start in zip(texts, anchors, strict=True))
    verifies = 0
    # Each pass drafts one block for every unfinished answer, and moves its anchor past the
    # drafts that match the stored text.
    while live := [i for i, text in enumerate(texts) if anchors[i] < len(text) - 1]:
        draft = drafter(
            [contexts[i] for i in live],
            torch.tensor([anchors[i] for i in live], device=device).split(1),
            torch.tensor([texts[i][anchors[i]] for i in live], device=device),
            drafter.config.num_slots,
        )
        verifies += len(live)
        for i, chain in zip(live, _greedy_chain(draft).tolist(), strict=True):
            anchors[i] += 1  # Every verify gives the bonus token.
            for drafted, true in zip(chain, texts[i][anchors[i] :], strict=False):
                if drafted != true:
                    break
                anchors[i] += 1
    return tokens, verifies


def _greedy_chain(draft: Draft) -> Tensor:
    """Follow the best-scored transition from slot to slot, and return the tokens [N, S]."""
    successors = draft.scores.argmax(-1)
    # Only the bonus token comes before the first slot, so its row 0 is the one to read.
    picks = [successors[:, 0, :1]]
    for slot in range(1, successors.shape[1]):
        picks.append(successors[:, slot].gather(1, picks[-1]))
    return draft.tokens.gather(2, torch.stack(picks, dim=1))[..., 0]
