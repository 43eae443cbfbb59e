"""A block that is being unmasked, and what its request asks for. Both live on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dllm_algorithms import Rule


class Sampling(NamedTuple):
    seed: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


class WantedLogprobs(NamedTuple):
    """Besides the token's own: the best `top`, and these `tokens`."""

    top: int = 0
    tokens: Sequence[int] = ()
    temperature: float = 1.0


class Logprobs(NamedTuple):
    value: float
    top_values: list[float]
    top_tokens: list[int]
    of_tokens: list[float]


@dataclass(frozen=True)
class RequestOptions:
    rule: Rule
    sampling: Sampling | None = None
    """None is greedy."""
    bias: tuple[Tensor, Tensor] | None = None
    """Tokens, and what is added to their logits. On the device."""
    logprobs: WantedLogprobs | None = None


@dataclass
class Block:
    options: RequestOptions
    start: int
    """The position of the first token."""
    given: int
    """How many of the tokens are the prompt's. They are left alone, masks too."""
    tokens: list[int]
    written_at: list[int]
    """For each position, the step that last wrote it, counted from 1; otherwise 0."""
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    memory: Tensor | None = None
    steps: int = 0
    steps_without_masks: int = 0
    changed: bool = True
    """Whether the last step wrote a token, so that its forward's KV is not the block's."""
    hint: list[tuple[int, float]] | None = None
    """Each position's likeliest token at the last step, and its probability."""

    @classmethod
    def after(
        cls, known: Sequence[int], size: int, mask_id: int, choices: RequestOptions
    ) -> "Block":
        """The block that holds the first position after `known`."""
        given = len(known) % size
        start = len(known) - given
        return cls(choices, start, given, [*known[start:]] + [mask_id] * (size - given), [0] * size)

    def following(self, mask_id: int) -> "Block":
        size = len(self.tokens)
        return Block(self.options, self.end, 0, [mask_id] * size, [0] * size)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_full(self) -> bool:
        return all(self.written_at[self.given :])

    @property
    def is_done(self) -> bool:
        spent = self.steps_without_masks >= self.options.rule.steps_without_masks()
        return self.is_full and (spent or not self.changed)

    def write(self, tokens: dict[int, int]) -> None:
        """Take one step, which puts these tokens at these places."""
        self.steps += 1
        self.steps_without_masks += self.is_full
        self.changed = bool(tokens)
        for place, token in tokens.items():
            self.tokens[place], self.written_at[place] = token, self.steps
