"""Defines what a rule sees and what it answers. N blocks of B positions take a step together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """Holds the statistics of one forward that a rule decides from.

    Each tensor is [N, B] unless it says otherwise. Probabilities come from the softmax over all
    tokens, the mask included, before any temperature.
    """

    tokens: Tensor
    """The blocks as the model saw them."""
    masked: Tensor
    """The positions still to be revealed."""
    editable: Tensor
    """The positions that an earlier step revealed. A prompt's positions are not among them."""
    picks: Tensor
    """The token that a position gets if it is chosen: `top` or a draw, and never the mask."""
    top: Tensor
    """The most likely token other than the mask."""
    confidence: Tensor
    """The probability of `picks`."""
    margin: Tensor
    """The probability of `top`, less the runner-up's."""
    entropy: Tensor
    """The entropy of the position's distribution, in nats."""
    sampled: Tensor
    """Whether `picks` was drawn."""
    memory: Tensor
    """[N, B, `memory_size`]: what the rule returned at the block's last step, or zeros at first."""
    probability: Callable[[Tensor], Tensor]
    """A function that returns the probabilities [N, B, M] of any tokens [N, B, M]."""


class Reveal(NamedTuple):
    """Holds the answer of a rule that also picks the tokens, or keeps a memory."""

    where: Tensor
    """Booleans [N, B]: the positions to write."""
    tokens: Tensor | None = None
    """The tokens to write instead of `picks`. A block that samples always keeps its draws."""
    memory: Tensor | None = None
    """What the block's next step gets as `Step.memory`."""


@dataclass(frozen=True)
class Rule:
    """Chooses which positions of a block to write at each step.

    A subclass implements `choose`. Its annotated attributes are its options, which users can set.
    """

    edits: ClassVar[bool] = False
    """Whether the rule may also choose `editable` positions."""

    def choose(self, step: Step) -> Tensor | Reveal:
        """Return booleans [N, B] for the positions to write, or a `Reveal`.

        The blocks belong to different requests, so treat each by itself. Do not read a tensor's
        value in Python, because that would make the host wait for the device.
        """
        raise NotImplementedError

    def memory_size(self, block_size: int) -> int:
        """Return how many floats each position keeps from one step to the next."""
        return 0

    def steps_without_masks(self) -> int:
        """Return how many more steps a full block may take. One that changes nothing ends it."""
        return 0

    def logit_offsets(self, tokens: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return a token [N, B] for each position, and what to add to its logit before `choose`."""
        return None

    def decide(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Call `choose`, and return where to write, which tokens, and the new memory.

        Do not override this. It keeps a rule from writing where it may not, and makes sure of
        progress: a block in which no mask was chosen reveals its most confident one.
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
