"""The tokens that a request can expect from a step of each width.

A tree's first nodes are a narrower tree, so a verify tells what each narrower width would have
accepted. A wider one follows the narrower ones, in the ratio that it had when it last ran.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

_FIRST_GUESS = 0.65
"""A tree of width Q accepts about this times ln Q drafts."""
_DECAY = 0.98
"""What a step leaves of the weight of recent drafts."""
_RECENT_DRAFTS, _USUAL_DRAFTS = 300, 2000
_LEVEL_WEIGHT, _SHAPE_WEIGHT, _USUAL_WEIGHT = 8, 24, 120
"""In drafts, the weight of the guess for the first band, for the others, and of the usual mean."""
_HOPE = 0.6
"""In standard errors. A band that has seldom run counts for more, so that it gets to run."""
_UNLIKELY = 1e-4
"""The chance below which a run of failed drafts disproves the mean acceptance."""


@dataclass
class _Mean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, total: float, weight: float, memory: float) -> None:
        self.fade(min(1, memory / max(self.weight, memory)))
        self.total += total
        self.weight += weight

    def fade(self, share: float) -> None:
        self.total *= share
        self.weight *= share

    def near(self, guess: float, weight: float) -> float:
        return (self.total + weight * guess) / (self.weight + weight)


class Gains:
    """A *band* is the nodes that a width adds to the next narrower one."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._guesses = [_FIRST_GUESS * math.log(end / start) for start, end in pairwise(widths)]
        self._recent = [_Mean() for _ in self._guesses]
        self._usual = [_Mean() for _ in self._guesses]
        """The first band's drafts a request, and each other's a draft of the bands before it."""
        self._tries = [0] * len(self._guesses)
        self._failures = 0

    def tick(self) -> None:
        for mean in self._recent:
            mean.fade(_DECAY)

    def add(self, width: int, requests: int, nodes: Sequence[int]) -> None:
        """`nodes` are those that the whole batch accepted, without the roots."""
        counts = [0] * self._widths.index(width)
        for node in nodes:
            counts[bisect_right(self._widths, node) - 1] += 1
        for band, count in enumerate(counts):
            self._tries[band] += requests
            self._recent[band].add(count, requests, _RECENT_DRAFTS)
            self._usual[band].add(count, sum(counts[:band]) if band else requests, _USUAL_DRAFTS)
        self._failures = 0 if nodes else self._failures + requests

    def tokens(self) -> list[float]:
        gains = [0.0]
        for band, (recent, usual) in enumerate(zip(self._recent, self._usual, strict=True)):
            base, first_base = (gains[-1], sum(self._guesses[:band])) if band else (1, 1)
            weight = _SHAPE_WEIGHT if band else _LEVEL_WEIGHT
            expected = base * usual.near(self._guesses[band] / first_base, weight)
            nodes = self._widths[band + 1] - self._widths[band]  # They often pass together.
            expected += _HOPE * math.sqrt(nodes * expected / (weight + self._tries[band]))
            gains.append(gains[-1] + recent.near(expected, _USUAL_WEIGHT))
        # Lookup accepts in bursts, and a mean alone would lose their gain on the failures after.
        # If drafts gain g tokens on average, about one in 1 + g gains none.
        credible = _UNLIKELY ** (-1 / self._failures) - 1 if self._failures else math.inf
        share = min(1, credible / max(gains[-1], 1e-9))
        return [1 + share * gain for gain in gains]
