"""What a rule sees, and what it answers. N blocks of B positions take one step together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One forward's statistics, each [N, B]. Probabilities are of the softmax over all tokens."""

    tokens: Tensor
    """The blocks as the model saw them."""
    masked: Tensor
    """The positions still to be revealed."""
    editable: Tensor
    """The positions that an earlier step revealed. A prompt's are neither."""
    picks: Tensor
    """The token that a position gets if it is chosen: `top`, or a draw. Never the mask."""
    top: Tensor
    """The most likely token other than the mask."""
    confidence: Tensor
    """The probability of `picks`."""
    margin: Tensor
    """The probability of `top`, less the runner-up's."""
    entropy: Tensor
    """In nats."""
    sampled: Tensor
    """Whether `picks` was drawn."""
    memory: Tensor
    """[N, B, `memory_size`]: what the rule returned at the block's last step; at first, zeros."""
    probability: Callable[[Tensor], Tensor]
    """The probabilities [N, B, M] of any tokens [N, B, M]."""


class Reveal(NamedTuple):
    """The answer of a rule that has more to say than where."""

    where: Tensor
    tokens: Tensor | None = None
    """In place of `picks`. They count only in greedy blocks: a draw is always honoured."""
    memory: Tensor | None = None


@dataclass(frozen=True)
class Rule:
    """Chooses positions. A subclass's annotated attributes are its options."""

    edits: ClassVar[bool] = False
    """Whether the rule may also choose `editable` positions."""

    def choose(self, step: Step) -> Tensor | Reveal:
        """Booleans [N, B]. Treat each block alone, and read no tensor's value in Python."""
        raise NotImplementedError

    def memory_size(self, block_size: int) -> int:
        """The floats that a position keeps from step to step."""
        return 0

    def steps_without_masks(self) -> int:
        """How many more steps a full block may take. It ends at the first that changes nothing."""
        return 0

    def logit_offsets(self, tokens: Tensor) -> tuple[Tensor, Tensor] | None:
        """A token [N, B] at each position, and what to add to its logit before the statistics."""
        return None

    def decide(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Where to write, which tokens, and the memory: `choose`, made safe. Do not override it.

        A block in which no mask was chosen reveals its most confident one.
        """
        answer = self.choose(step)
        where, tokens, memory = answer if isinstance(answer, Reveal) else Reveal(answer)
        tokens = step.picks if tokens is None else torch.where(step.sampled, step.picks, tokens)
        reveals = where & step.masked
        best = torch.where(step.masked, step.confidence, -1).argmax(1, keepdim=True)
        forced = torch.zeros_like(reveals).scatter_(1, best, ~reveals.any(1, keepdim=True))
        writes = reveals | (forced & step.masked)
        if self.edits:
            writes |= where & step.editable & (tokens != step.tokens)
        return writes, tokens, step.memory if memory is None else memory
