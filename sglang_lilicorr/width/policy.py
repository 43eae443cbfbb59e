"""How wide the next step should be, by one model of its cost and one of its tokens.

A step drafts only if that clearly ends the requests sooner. It then takes the width with the most
tokens a second. A step of width 1 has no draft, and is called a pause.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from sglang_lilicorr.width.costs import Load, StepCosts, Timing
from sglang_lilicorr.width.gains import Gains

LUCK_SPREAD = 0.4
"""The standard deviation of the logarithm of a request's accepted drafts, over its whole answer."""
_NOISE = 0.03
"""A smaller gain over plain decoding is not worth a draft, since the models may be off by that."""
_PROBE_SHARE = 0.005
"""The share of the time that may be lost to keeping the models true for other widths."""
_IN_REACH = 0.75
"""The share of the best width's speed from which a pause is worth a try."""
_SHORTEST_GAP, _FIRST_GAP, _LONGEST_GAP = 24, 64.0, 1024
"""Steps between two tries of a width. A gap at most doubles, so a bad profile does not last."""
_RESTS = 3
"""After a pause is chosen, so many more at that batch size follow without a look at the models."""


class WidthPolicy:
    """It chooses each step's width, and learns from the steps' times and accepted drafts."""

    def __init__(self, widths: Sequence[int], graph_limit: int, luck_spread: float = 0.0) -> None:
        """`widths` rise from 1. With a `luck_spread` of 0, all requests advance alike."""
        self.widths = widths
        self.costs = StepCosts(widths, graph_limit)
        self._luck_spread = luck_spread
        self._gains = {is_sampling: Gains(widths) for is_sampling in (False, True)}
        self._step = 0
        self._last_run, self._patience = [0] * len(widths), [_FIRST_GAP] * len(widths)
        self._rests: list[tuple[int, bool]] = []
        self._timed_pauses = 0

    def choose(self, load: Load) -> int:
        self._step += 1
        gains, kind = self._gains[load.is_sampling], (load.requests, load.is_sampling)
        gains.tick()
        if (self._rests and self._rests.pop() == kind) or load.ending == load.requests:
            return 1
        seconds = self.costs.seconds(load)
        drafts = (np.array(gains.tokens()) - 1) * (1 - load.ending / load.requests)
        rates = (1 + drafts) / seconds
        # Drafting must beat a pause by `_NOISE`, with only the drafts that end the batch sooner.
        cautious = (1 + drafts * self._lasting_share(load, seconds[0])) / seconds / (1 + _NOISE)
        if cautious[1:].max() < rates[0]:
            rates[1:] = cautious[1:]
        place = self._best_or_rival(rates.tolist(), seconds.tolist())
        self._last_run[place] = self._step
        self._rests = [kind] * _RESTS if rates.argmax() == place == 0 else []
        return self.widths[place]

    def _lasting_share(self, load: Load, paused_seconds: float) -> float:
        """The share of the accepted drafts that makes a batch end sooner.

        A batch's fixed cost, the read of the weights, is paid until its unluckiest request ends.
        So only that request's drafts save any of it.
        """
        if load.requests == 1 or not self._luck_spread:
            return 1.0
        alone = Load(1, load.cached // load.requests, load.is_sampling)
        fixed_share = min(1.0, self.costs.seconds(alone)[0] / paused_seconds)
        # This is Blom's estimate of the least of so many normal draws.
        least = NormalDist().inv_cdf(0.625 / (load.requests + 0.25))
        return 1 - fixed_share * (1 - math.exp(self._luck_spread * least))

    def record_timing(self, timing: Timing) -> None:
        """Refine the cost model. While drafting is paused, only every fourth step is used."""
        self._timed_pauses = self._timed_pauses + 1 if timing.width == 1 else 0
        if self._timed_pauses <= _RESTS or self._timed_pauses % (_RESTS + 1) == 0:
            self.costs.refine(timing)

    def record_accepted(self, load: Load, width: int, nodes: Sequence[int]) -> None:
        self._gains[load.is_sampling].add(width, load.requests, nodes)

    def _best_or_rival(self, rates: list[float], seconds: list[float]) -> int:
        places = range(len(rates))
        best = max(places, key=rates.__getitem__)
        rivals = [place for place in places if place and abs(place - best) == 1]
        if rates[0] > _IN_REACH * rates[best]:
            rivals.append(0)
        if best == 0:
            rivals = [max(places[1:], key=rates.__getitem__)]
        for place in rivals:
            lost_steps = seconds[place] / seconds[best] * (1 - rates[place] / rates[best])
            gap = max(_SHORTEST_GAP, lost_steps * len(rivals) / _PROBE_SHARE)
            if self._step - self._last_run[place] >= (gap := min(gap, self._patience[place])):
                self._patience[place] = min(2 * gap, _LONGEST_GAP)
                return place
        return best
