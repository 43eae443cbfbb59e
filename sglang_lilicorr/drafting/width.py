"""How wide the next step should be: the width with the most tokens a second, by two models."""

from collections.abc import Sequence

import numpy as np

from sglang_lilicorr.drafting.costs import Load, StepCosts, Timing
from sglang_lilicorr.drafting.gains import Gains

_PROBE_SHARE = 0.005
"""The share of the time that may be lost to keeping the models true for other widths."""
_IN_REACH = 0.75
"""The share of the best width's speed from which a pause is worth a try."""
_SHORTEST_GAP, _FIRST_GAP, _LONGEST_GAP = 24, 64.0, 1024
"""Steps between two tries of a width. A gap at most doubles, so a bad profile does not last."""
_RESTS = 3
"""After a pause is chosen, so many more at that batch size follow without a look at the models."""


class WidthPolicy:
    def __init__(self, widths: Sequence[int], graph_limit: int) -> None:
        """`widths` rise from 1, which is plain decoding."""
        self.widths, self.costs = widths, StepCosts(widths, graph_limit)
        self._gains = {is_sampling: Gains(widths) for is_sampling in (False, True)}
        self._step = 0
        self._last_run, self._patience = [0] * len(widths), [_FIRST_GAP] * len(widths)
        self._rests: list[tuple[int, bool]] = []
        self._timed_pauses = 0

    def choose(self, load: Load) -> int:
        self._step += 1
        gains, kind = self._gains[load.is_sampling], (load.requests, load.is_sampling)
        gains.tick()
        if self._rests and self._rests.pop() == kind:
            return 1
        seconds = self.costs.seconds(load)
        rates = np.divide(gains.tokens(), seconds).tolist()
        place = self._best_or_rival(rates, seconds.tolist())
        self._last_run[place] = self._step
        self._rests = [kind] * _RESTS if rates[0] == max(rates) and place == 0 else []
        return self.widths[place]

    def timed(self, timing: Timing) -> None:
        """Of a long pause, every few steps are enough."""
        self._timed_pauses = self._timed_pauses + 1 if timing.width == 1 else 0
        if self._timed_pauses <= _RESTS or self._timed_pauses % (_RESTS + 1) == 0:
            self.costs.refine(timing)

    def accepted(self, load: Load, width: int, nodes: Sequence[int]) -> None:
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
