"""Decides how wide the next step should be, from a model of its cost and a model of its tokens.

A step drafts only if that clearly ends the requests sooner. It then takes the width with the most
tokens a second. A step of width 1 has no draft, and is called a *pause*. Now and then a step
*explores* a width other than the best, so that the models stay true for that width too.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sglang_lilicorr.width.costs import Array, Load, StepCosts, Timing
from sglang_lilicorr.width.gains import Gains
from sglang_lilicorr.width.reasons import Reason

LUCK_SPREAD = 0.4
"""How much requests differ in acceptance: the standard deviation of the logarithm of a request's
accepted drafts, over its whole answer."""
_MARGIN = 0.03
"""A smaller gain over plain decoding is not worth a draft, since the models may be off by that."""
_EXPLORATION_SHARE = 0.002
"""The share of the time that exploring may lose."""
_PAUSE_WORTH_EXPLORING = 0.75
"""A pause is explored only if it should reach this share of the best width's speed."""
_SHORTEST_GAP = 24
_FIRST_GAP_LIMIT = 64.0
_LAST_GAP_LIMIT = 1024
"""A *gap* is the steps between two runs of a width. Its limit starts low and at most doubles with
each exploration, so that a width which a bad profile has made look slow is soon tried again."""
_REPEATED_PAUSES = 3
"""A pause is repeated this often for a like batch without asking the models, to save host time."""


class _Outlook(NamedTuple):
    """Holds what the models expect of each width under one load. Index 0 is the pause."""

    seconds: Array
    speeds: Array
    """A request's tokens a second."""
    cautious_speeds: Array
    """The same with only the drafts that end the batch sooner, and less the margin."""

    def speeds_of_first(self, count: int) -> Array:
        """Return the speeds by which to choose among the `count` narrowest widths.

        To beat a pause, a width must win with its cautious speed. If one does, the widths are
        compared by their full speeds.
        """
        beats_pause = self.cautious_speeds[:count].argmax() > 0
        return (self.speeds if beats_pause else self.cautious_speeds)[:count]


class WidthPolicy:
    """Chooses each step's width, and learns from the steps' times and accepted drafts."""

    def __init__(self, widths: Sequence[int], luck_spread: float = 0.0) -> None:
        """`widths` rise from 1. With a `luck_spread` of 0, all requests advance alike."""
        self.widths = widths
        self.costs = StepCosts(widths)
        self._luck_spread = luck_spread
        self._gains = {is_sampling: Gains(widths) for is_sampling in (False, True)}
        self._step = 0
        self._last_run = [0] * len(widths)
        self._gap_limits = [_FIRST_GAP_LIMIT] * len(widths)
        self._planned_pauses: list[tuple[int, bool]] = []
        """For each pause still to repeat, the batch size and sampling mode that it holds for."""
        self._timed_pauses = 0
        self._allowed = len(widths)
        """The number of widths that the cap leaves."""
        self._outlook: _Outlook | None = None
        """What the latest choice rests on, unless it was made without the models."""
        self._reason: Reason | None = None
        """Its reason, once that has been worked out."""

    def cap(self, max_width: int) -> None:
        """Choose no wider than `max_width` from now on. It must be one of the widths."""
        self._allowed = self.widths.index(max_width) + 1
        self._planned_pauses.clear()

    def choose(self, load: Load) -> int:
        """Return the width for a step under this load."""
        self._step += 1
        self._gains[load.is_sampling].tick()
        batch_kind = load.requests, load.is_sampling
        if self._planned_pauses and self._planned_pauses.pop() == batch_kind:
            return 1
        self._outlook = None
        self._reason = None
        if load.ending == load.requests or self._allowed == 1:
            return 1

        self._outlook = self._weigh(load)
        speeds = self._outlook.speeds_of_first(self._allowed)
        index = self._best_or_explored(speeds.tolist(), self._outlook.seconds.tolist())
        self._last_run[index] = self._step
        pauses_by_choice = speeds.argmax() == index == 0
        self._planned_pauses = [batch_kind] * _REPEATED_PAUSES if pauses_by_choice else []
        return self.widths[index]

    def reason_for(self, load: Load, width: int) -> Reason:
        """Say why the step under `load` has `width`, which `choose` has just returned for it."""
        if self._reason is None:
            self._reason = self._find_reason(load)
        is_explored = self._reason is Reason.LOAD and width > 1
        return Reason.CHOSEN if is_explored else self._reason

    def expected_speedups(self, load: Load) -> list[float]:
        """Return each width's speed over that of a pause, as `choose` weighs them without a cap."""
        speeds = self._weigh(load).speeds_of_first(len(self.widths))
        return (speeds / speeds[0]).tolist()

    def record_timing(self, timing: Timing) -> None:
        """Refine the cost model. While drafting is paused, only every fourth step is used."""
        self._timed_pauses = self._timed_pauses + 1 if timing.width == 1 else 0
        is_long_pause = self._timed_pauses > _REPEATED_PAUSES
        if not is_long_pause or self._timed_pauses % (_REPEATED_PAUSES + 1) == 0:
            self.costs.refine(timing)

    def record_accepted(self, load: Load, width: int, nodes: Sequence[int]) -> None:
        """Refine the gain model with the nodes that a whole batch accepted, without the roots."""
        self._gains[load.is_sampling].add(width, load.requests, nodes)

    def _weigh(self, load: Load) -> _Outlook:
        seconds = self.costs.seconds(load)
        tokens = np.array(self._gains[load.is_sampling].tokens())
        drafts = (tokens - 1) * (1 - load.ending / load.requests)
        speeds = (1 + drafts) / seconds
        useful_drafts = drafts * self._useful_share(load, seconds[0])
        cautious_speeds = (1 + useful_drafts) / seconds
        cautious_speeds[1:] /= 1 + _MARGIN
        return _Outlook(seconds, speeds, cautious_speeds)

    def _find_reason(self, load: Load) -> Reason:
        if self._outlook is None:
            return Reason.CHOSEN
        best = self._outlook.speeds_of_first(len(self.widths)).argmax()
        if best >= self._allowed:
            return Reason.CAPPED
        if best > 0 or load.requests == 1:
            return Reason.CHOSEN
        pays_alone = self._weigh(_lone_request_of(load)).cautious_speeds.argmax() > 0
        return Reason.LOAD if pays_alone else Reason.CHOSEN

    def _useful_share(self, load: Load, pause_seconds: float) -> float:
        """Return the share of the accepted drafts that makes a batch end sooner.

        A batch's fixed cost, which is reading the weights, is paid until its unluckiest request
        ends. So only that request's drafts save any of the fixed cost.
        """
        if load.requests == 1 or not self._luck_spread:
            return 1.0
        fixed_share = min(1.0, self.costs.seconds(_lone_request_of(load))[0] / pause_seconds)
        # This is Blom's estimate of the least of `load.requests` standard normal draws.
        worst_luck = NormalDist().inv_cdf(0.625 / (load.requests + 0.25))
        return 1 - fixed_share * (1 - math.exp(self._luck_spread * worst_luck))

    def _best_or_explored(self, speeds: list[float], seconds: list[float]) -> int:
        """Return the index of the fastest width, unless a rival is due to be explored."""
        best = max(range(len(speeds)), key=speeds.__getitem__)
        rivals = self._rivals_of(best, speeds, seconds)
        for rival in rivals:
            # The more time a step at this width would lose, the more seldom it is explored.
            lost_steps = seconds[rival] / seconds[best] * (1 - speeds[rival] / speeds[best])
            gap = max(_SHORTEST_GAP, lost_steps * len(rivals) / _EXPLORATION_SHARE)
            gap = min(gap, self._gap_limits[rival])
            if self._step - self._last_run[rival] >= gap:
                self._gap_limits[rival] = min(2 * gap, _LAST_GAP_LIMIT)
                return rival
        return best

    def _rivals_of(self, best: int, speeds: list[float], seconds: list[float]) -> list[int]:
        """Return the indices of the widths that are worth exploring. Index 0 is the pause."""
        drafting = range(1, len(speeds))
        if best == 0:
            return [max(drafting, key=speeds.__getitem__)]
        rivals = [best - 1] if best > 1 else []
        if wider := drafting[best:]:
            # A width whose graph pads this batch may lose even if all its drafts are accepted. It
            # must not hide the wider ones.
            hopeful = (i for i in wider if self.widths[i] / seconds[i] > speeds[best])
            rivals.append(next(hopeful, wider[0]))
        if speeds[0] > _PAUSE_WORTH_EXPLORING * speeds[best]:
            rivals.append(0)
        return rivals


def _lone_request_of(load: Load) -> Load:
    return Load(1, load.cached // load.requests, load.is_sampling)
