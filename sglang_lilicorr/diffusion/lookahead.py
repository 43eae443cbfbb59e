"""Guessed states as further rows of a forward, and how many of them pay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_lilicorr.diffusion.config import DiffusionConfig
from sglang_lilicorr.diffusion.guesses import NEXT, Guesser, GuessTracker, Shape
from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.interfaces import DiffusionRunner, Ranks, Request, Row
from sglang_lilicorr.width.costs import Load, Timing
from sglang_lilicorr.width.policy import WidthPolicy

WIDTHS = (1, 2, 4, 8)
"""A block's real state and its guesses, when the server chooses."""
_LEARNERS = 4
"""The blocks of a forward whose hunches are followed. All requests share what is learnt from them,
so none is a salted request's."""
_FADE = 0.1


class State(NamedTuple):
    """All that a block's logits depend on, beside the text that was final before the forward."""

    req: Request
    tokens: tuple[int, ...]
    finished: tuple[tuple[int, ...], ...] = ()
    """The blocks since then."""


class Place(NamedTuple):
    row: int
    rank: int
    """Among its block's guesses, from 1."""


@dataclass
class Guesses:
    rows: list[Row] = field(default_factory=list)
    places: dict[State, Place] = field(default_factory=dict)
    load: Load | None = None
    """None if no block had a hunch."""
    width: int = 1
    has_salt: bool = False
    """A salted request is in the forward, so its hits may not set other requests' widths."""


class Lookahead:
    def __init__(self, config: DiffusionConfig, runner: DiffusionRunner, ranks: Ranks) -> None:
        self._config, self._runner, self._ranks = config, runner, ranks
        self._guesser, self._policy = Guesser(), WidthPolicy(WIDTHS, config.rows)
        self._later_steps = dict.fromkeys(WIDTHS, 0.0)
        self.guesses = self.hits = 0

    def plan(self, progress: Mapping[Request, Progress], real: Sequence[Row], used: int) -> Guesses:
        """For the `real` rows that take a step. The forward has `used` rows already."""
        own = [(row.req, progress[row.req]) for row in real]
        if self._config.lookahead == 0 or not any(one.block.hint for _, one in own):
            return Guesses()
        is_sampling = any(one.block.options.sampling for _, one in own)
        load = Load(len(own), sum(row.start for row in real), is_sampling)
        has_salt = any(row.req.cache_salt for row in real)
        guesses = Guesses(load=load, width=self._width(load), has_salt=has_salt)
        wanted, learners = [], 0
        for req, one in own:
            learns = one.block.hint is not None and learners < _LEARNERS and not req.cache_salt
            hunches = self._guesser.hunches(one.block) if learns or guesses.width > 1 else []
            if hunches and guesses.width > 1:
                hunch = max(hunches, key=lambda x: x.habits.best(guesses.width - 1)[0])
                shapes = hunch.habits.best(guesses.width - 1)[1]
                wanted += [(rank, req, hunch, shape) for rank, shape in enumerate(shapes, 1)]
            for hunch in hunches if learns else ():
                hunch.habits.tried()
                one.hunches.append(hunch)
            learners += learns
        room = min(self._config.rows - used, 2 * len(wanted))
        room = self._runner.room_for_guesses(room) if room > 0 else 0
        for rank, req, hunch, shape in sorted(wanted, key=lambda guess: guess[0]):
            self._add(guesses, range(used, used + room), rank, req, progress[req], hunch, shape)
        return guesses

    def learn(self, guesses: Guesses, hits: Sequence[int], first: float, later: float) -> None:
        """The ranks that hit, and the seconds up to the forward's first step and after it."""
        self.hits += len(hits)
        if self._config.lookahead is not None or guesses.load is None:
            return
        width = guesses.width
        if not guesses.has_salt:
            self._policy.record_accepted(guesses.load, width, hits)
            if first:
                self._later_steps[width] += _FADE * (later / first - self._later_steps[width])
        if first:  # The hits' own time varies too much for the cost model, so it gets their mean.
            self._policy.record_timing(
                Timing(guesses.load, width, first * (1 + self._later_steps[width]))
            )

    def _width(self, load: Load) -> int:
        if self._config.lookahead is not None:
            return 1 + self._config.lookahead
        return self._ranks.agree(self._policy.choose(load), votes=int(self._ranks.is_leader))

    def _add(
        self,
        guesses: Guesses,
        free: range,
        rank: int,
        req: Request,
        progress: Progress,
        hunch: GuessTracker,
        shape: Shape,
    ) -> None:
        """NEXT takes two rows: the full block, and the masks that follow it."""
        block, masks = progress.block, (self._config.mask_id,) * self._config.block_size
        if (tokens := hunch.tokens(shape)) is None:
            return
        if shape == NEXT and (self._config.is_causal or block.end > progress.last_start):
            return
        state, places = State(req, tuple(tokens)), guesses.places
        is_new = tokens != block.tokens and state not in places
        needed = is_new + (shape == NEXT)
        if not needed or len(guesses.rows) + needed > len(free):
            return
        if is_new:
            places[state] = Place(free[len(guesses.rows)], rank)
            guesses.rows.append(Row(req, block.start, tokens, is_guess=True))
        if shape == NEXT:
            follows = places[state].row if state in places else None
            places[State(req, masks, (state.tokens,))] = Place(free[len(guesses.rows)], rank)
            guesses.rows.append(Row(req, block.end, masks, is_guess=True, follows=follows))
        self.guesses += 1
