"""How wide the next step should be, from the costs and the acceptance of the steps before it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

_DECAY = 0.99
"""What a step leaves of the weight of earlier acceptance."""
_MEMORY = 160
"""The most drafts that acceptance is averaged over. A large batch can thus change it quickly."""
_UNLIKELY = 1e-3
"""The chance below which a run of failed drafts disproves the mean acceptance."""
_TIMINGS = 9
_FRESH = 3
"""The steps of a run that tell its mode's cost. Later ones tell how the machine's pace drifts."""
_TIMING_LIFE = 256
"""The steps after which a timing gives way to two newer ones. One alone may be a hiccup."""
_PROBE_SHARE = 0.01
"""The share of the time that may be lost to trying a worse mode again."""
_SHORTEST_GAP, _LONGEST_GAP = 16, 1024
"""Steps between two such tries. A gap at most doubles, so a mode outlives a very bad timing."""


class Mode(NamedTuple):
    width: int
    """1 is plain decoding."""
    sampled: bool = False
    """A sampled chain in place of the tree."""

    def __str__(self) -> str:
        return f"sampled {self.width}" if self.sampled else str(self.width)


@dataclass
class _Gain:
    """The recent mean of the drafts that a request accepts in a step. It starts out hopeful."""

    mean: float
    weight: float = 8.0

    def add(self, accepted: int, requests: int) -> None:
        self.weight = min(self.weight, _MEMORY) + requests
        self.mean += (accepted - requests * self.mean) / self.weight


class _Costs:
    """Seconds a step at one pace, by mode and batch size.

    Other load and growing contexts slow all modes, but only the one that runs would show it.
    """

    def __init__(self) -> None:
        self._timings: dict[Mode, dict[int, deque[tuple[int, float]]]] = {}
        self._medians: dict[Mode, dict[int, float]] = defaultdict(dict)
        self._paces = deque([1.0] * _FRESH, maxlen=_FRESH)
        self._running: tuple[Mode, int] | None = None
        self._run_length = 0

    def add(self, mode: Mode, requests: int, seconds: float, step: int) -> None:
        if mode not in self._timings:  # Its first step compiles kernels.
            self._timings[mode] = defaultdict(lambda: deque(maxlen=_TIMINGS))
            return
        self._run_length = self._run_length + 1 if self._running == (mode, requests) else 1
        self._running = mode, requests
        if self._run_length > _FRESH:
            self._paces.append(seconds / self._medians[mode][requests])
            return
        timings = self._timings[mode][requests]
        timings.append((step, seconds / median_low(self._paces)))
        while len(timings) > 2 and timings[0][0] < step - _TIMING_LIFE:
            timings.popleft()
        self._medians[mode][requests] = median_low(seconds for _, seconds in timings)

    def is_known(self, mode: Mode, requests: int) -> bool:
        return requests in self._medians[mode]

    def at_least(self, mode: Mode, requests: int) -> float:
        """A larger batch never takes less time, and a smaller one never less for each request."""
        if not (medians := self._medians[mode]):
            return 0.0
        nearest = min(medians, key=lambda size: max(size / requests, requests / size))
        return medians[nearest] * min(1, requests / nearest)


class WidthPolicy:
    """Serves the mode with the most tokens a second, and tries the others now and then.

    A tree's first nodes are a narrower tree, so a step also tells what that would have accepted.
    """

    def __init__(self, modes: Sequence[Mode]) -> None:
        self.modes = sorted(modes)
        self._trees = [mode for mode in self.modes if not mode.sampled]
        # A tree's gain is what it accepts beyond the next narrower one.
        self._gains = {mode: _Gain(0.3 if mode in self._trees[2:] else 1.0) for mode in modes}
        self._costs = _Costs()
        self._step = self._failures = 0
        self._last_run = dict.fromkeys(modes, 0)
        self._patience: dict[Mode, float] = dict.fromkeys(modes, _SHORTEST_GAP)

    def choose(self, requests: int, may_sample: bool = True) -> Mode:
        self._step += 1
        for gain in self._gains.values():
            gain.weight *= _DECAY
        mode = self._choose(requests, self.modes if may_sample else self._trees)
        self._last_run[mode] = self._step
        return mode

    def timed(self, mode: Mode, requests: int, seconds: float) -> None:
        self._costs.add(mode, requests, seconds, self._step)

    def accepted(self, mode: Mode, requests: int, nodes: Sequence[int]) -> None:
        """`nodes` are those that the whole batch accepted, without the bonus tokens."""
        if mode.sampled:
            self._gains[mode].add(len(nodes), requests)
            return
        for narrower, tree in zip(self._trees, self._trees[1:], strict=False):
            if tree <= mode:
                count = sum(narrower.width <= node < tree.width for node in nodes)
                self._gains[tree].add(count, requests)
        if mode.width > 1:
            self._failures = 0 if nodes else self._failures + requests
            self._doubt()

    def _doubt(self) -> None:
        """Lookup accepts in bursts. A mean alone would lose what each gained on failures after it.

        If drafts gain g tokens on average, about one in 1 + g gains none.
        """
        gain = self._tokens(self._trees[-1]) - 1
        if self._failures and gain > (credible := _UNLIKELY ** (-1 / self._failures) - 1):
            for tree in self._trees:
                self._gains[tree].mean *= credible / gain

    def _choose(self, requests: int, modes: list[Mode]) -> Mode:
        cost = self._estimate(requests)
        rate = {mode: self._tokens(mode) / cost[mode] for mode in modes}
        timed = [mode for mode in modes if self._costs.is_known(mode, requests)]
        if not timed:
            seen = [mode for mode in modes if self._costs.at_least(mode, requests)]
            return max(seen, key=rate.__getitem__, default=modes[0])
        best = max(timed, key=rate.__getitem__)
        # From the narrowest up, since each timing may rule out the wider ones.
        if untried := [mode for mode in modes if rate[mode] > rate[best]]:
            return untried[0]

        rivals = [mode for mode in modes if mode != best and self._are_neighbours(mode, best)]
        for mode in rivals:
            lost_steps = cost[mode] / cost[best] * (1 - rate[mode] / rate[best])
            gap = max(_SHORTEST_GAP, lost_steps * len(rivals) / _PROBE_SHARE)
            if self._step - self._last_run[mode] >= (gap := min(gap, self._patience[mode])):
                self._patience[mode] = min(2 * gap, _LONGEST_GAP)
                return mode
        return best

    def _estimate(self, requests: int) -> dict[Mode, float]:
        """Each mode's cost. One that is not timed at this size gets the least that it could be."""
        cost: dict[Mode, float] = {}
        for mode in self.modes:
            narrower = [tree for tree in self._trees if tree < mode]
            floor = cost[narrower[-1]] if narrower else 1e-9
            if len(narrower) > 2:  # Cost is convex in width. Half of the slope allows for noise.
                first, second = narrower[-2:]
                slope = max(0, cost[second] - cost[first]) / (second.width - first.width)
                floor += slope / 2 * (mode.width - second.width)
            least = self._costs.at_least(mode, requests)
            cost[mode] = least if self._costs.is_known(mode, requests) else max(least, floor)
        return cost

    def _tokens(self, mode: Mode) -> float:
        parts = [mode] if mode.sampled else [tree for tree in self._trees[1:] if tree <= mode]
        return 1 + sum(self._gains[part].mean for part in parts)

    def _are_neighbours(self, one: Mode, other: Mode) -> bool:
        first, second = (self._trees.index(Mode(mode.width)) for mode in (one, other))
        return abs(first - second) <= 1 or one.sampled
