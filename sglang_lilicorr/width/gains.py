"""Models the tokens that a request can expect from a step of each width.

A *band* is the nodes that a width adds to the next narrower one: with the widths 1, 4 and 8, the
bands are nodes 1 to 3 and nodes 4 to 7. A tree's first nodes are a narrower tree, so one verify
measures every band up to its width. A band beyond that is assumed to rise and fall with the
narrower ones, in the ratio that it had when it last ran.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

_PRIOR_SLOPE = 0.65
"""Before any measurement, a tree of width Q is expected to accept this times ln Q drafts."""
_RECENT_DECAY = 0.98
"""Every step multiplies the weight of the recent means by this, whether it drafts or not."""
_RECENT_MEMORY = 300
_LONG_RUN_MEMORY = 2000
"""The largest weight that a long-run mean keeps. `_RECENT_MEMORY` is that of a recent one."""
_FIRST_BAND_PRIOR_WEIGHT = 8
_LATER_BAND_PRIOR_WEIGHT = 24
_LONG_RUN_WEIGHT = 120
"""The long-run estimate is the prior of the recent mean, and counts as this many drafts there."""
_OPTIMISM = 0.6
"""This many standard errors are added to a band, so that one which has seldom run gets to run."""
_DISPROVING_CHANCE = 1e-4
"""A run of failed drafts disproves any mean acceptance under which it is less likely than this."""


@dataclass
class _FadingMean:
    """Keeps a weighted mean in which older observations count for less."""

    total: float = 0.0
    weight: float = 0.0

    def add(self, total: float, weight: float, memory: float) -> None:
        """Add observations, after fading the earlier ones to a weight of at most `memory`."""
        self.fade(min(1, memory / max(self.weight, memory)))
        self.total += total
        self.weight += weight

    def fade(self, share: float) -> None:
        self.total *= share
        self.weight *= share

    def with_prior(self, prior: float, prior_weight: float) -> float:
        return (self.total + prior_weight * prior) / (self.weight + prior_weight)


class Gains:
    """Estimates a step's tokens at each width, from the drafts that earlier steps accepted."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._priors = [_PRIOR_SLOPE * math.log(end / start) for start, end in pairwise(widths)]
        self._recent = [_FadingMean() for _ in self._priors]
        """Each band's accepted drafts per request, lately."""
        self._long_run = [_FadingMean() for _ in self._priors]
        """The first band's accepted drafts per request, and each later band's per draft that the
        bands before it accepted."""
        self._tries = [0] * len(self._priors)
        self._failures = 0
        """The number of trees that were verified since a step last accepted any draft."""

    def tick(self) -> None:
        """Age the recent means by one step."""
        for mean in self._recent:
            mean.fade(_RECENT_DECAY)

    def add(self, width: int, requests: int, nodes: Sequence[int]) -> None:
        """Count one step. `nodes` are those that the whole batch accepted, without the roots."""
        counts = [0] * self._widths.index(width)
        for node in nodes:
            band = bisect_right(self._widths, node) - 1
            counts[band] += 1
        for band, count in enumerate(counts):
            self._tries[band] += requests
            self._recent[band].add(count, requests, _RECENT_MEMORY)
            reference = sum(counts[:band]) if band else requests
            self._long_run[band].add(count, reference, _LONG_RUN_MEMORY)
        self._failures = 0 if nodes else self._failures + requests

    def tokens(self) -> list[float]:
        """Return a request's expected tokens at each width: one, plus its accepted drafts."""
        drafts = [0.0]
        for band, recent in enumerate(self._recent):
            long_run = self._long_run_estimate(band, narrower_drafts=drafts[-1])
            drafts.append(drafts[-1] + recent.with_prior(long_run, _LONG_RUN_WEIGHT))
        share = min(1, self._credible_drafts() / max(drafts[-1], 1e-9))
        return [1 + share * count for count in drafts]

    def _long_run_estimate(self, band: int, narrower_drafts: float) -> float:
        """Estimate a band's accepted drafts, given those of all the bands before it."""
        if band == 0:
            prior_weight = _FIRST_BAND_PRIOR_WEIGHT
            expected = self._long_run[band].with_prior(self._priors[band], prior_weight)
        else:
            prior_weight = _LATER_BAND_PRIOR_WEIGHT
            prior_ratio = self._priors[band] / sum(self._priors[:band])
            expected = narrower_drafts * self._long_run[band].with_prior(prior_ratio, prior_weight)
        # A band's nodes are often accepted together, so the variance grows with their number.
        nodes = self._widths[band + 1] - self._widths[band]
        standard_error = math.sqrt(nodes * expected / (prior_weight + self._tries[band]))
        return expected + _OPTIMISM * standard_error

    def _credible_drafts(self) -> float:
        """Return the highest mean acceptance that the current run of failures leaves credible.

        Lookup's drafts are accepted in bursts. A mean alone would keep the tree wide long after a
        burst, and so lose what the burst had gained. If trees accept g drafts on average, about
        one in 1 + g accepts none, so n failures in a row have the chance (1 + g) ** -n.
        """
        if not self._failures:
            return math.inf
        return _DISPROVING_CHANCE ** (-1 / self._failures) - 1
