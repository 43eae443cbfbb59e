"""The seconds that a step takes, as a model that a profile fits and serving refines.

They are a sum of positive terms, times a factor for the width and one for the machine's pace. An
extended Kalman filter keeps a Gaussian belief about the logarithms of all these.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

_TERMS = {  # A first guess of each, beside the first.
    "a step": 1.0,
    "a request": 0.02,
    "a step outside the graphs": 0.1,
    "a draft": 0.15,
    "a request's draft": 0.02,
    "a cached token": 2e-5,
    "a cached token, for each draft token": 1e-6,
    "a cached token, for the drafter": 3e-6,
    "a sampled token": 2e-3,
}
_KNOTS = np.array([1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 384, 512, 1024.0])
"""A token has one price between two of these counts. On a GPU the first hundred are nearly free."""
_TOKEN_GUESS = 0.01
_SIZE = len(_TERMS) + len(_KNOTS)
# Standard deviations, of logarithms.
_GUESS, _PRICE_CHANGE, _WIDTH_FACTOR, _FIRST_PACE = 1.5, 1.0, 0.03, 10.0
_NOISE, _PACE_DRIFT = 0.06, 0.02
_SURPRISE = 2.5
"""In standard deviations. A timing counts for no more than this."""
_FORGETTING, _UNLIKE_SERVING = 1e-5, 0.02
"""The shares of the first doubt that return: with each step, and after the profile."""


class Load(NamedTuple):
    requests: int
    cached: int
    """Tokens, of all requests together."""
    is_sampling: bool = False
    ending: int = 0
    """The requests that are at their last token, so that no draft can help them."""


class Timing(NamedTuple):
    load: Load
    width: int
    seconds: float


class StepCosts:
    def __init__(self, widths: Sequence[int], graph_limit: int) -> None:
        """More than `graph_limit` requests run without a graph."""
        self._widths, self._graph_limit = tuple(widths), graph_limit
        guesses = [*_TERMS.values(), *[_TOKEN_GUESS] * len(_KNOTS), *[1.0] * (len(widths) + 1)]
        self._guess = np.log(guesses)
        spreads = [_GUESS] * _SIZE + [_WIDTH_FACTOR] * len(widths) + [_FIRST_PACE]
        self._doubt = np.diag(np.square(spreads))
        knot, prices = np.arange(len(_KNOTS)), slice(len(_TERMS), _SIZE)
        self._doubt[prices, prices] = _GUESS**2 + _PRICE_CHANGE**2 * np.minimum.outer(knot, knot)
        self.reset()

    def reset(self) -> None:
        """Go back to the first guesses."""
        self._mean = self._guess.copy()
        self._covariance = self._doubt.copy()
        self._last_width = 0
        self._surprises = dict.fromkeys(self._widths, 0.0)

    def seconds(self, load: Load) -> Array:
        """At each width."""
        factors = np.exp(self._mean)
        return (self._amounts(load) @ factors[:_SIZE]) * factors[_SIZE:-1] * factors[-1]

    def fit(self, timings: Sequence[Timing]) -> None:
        """Start over from a profile, by Gauss-Newton."""
        self._mean, precision = self._guess.copy(), np.linalg.inv(self._doubt)
        self._mean[-1] += np.median([self._linearise(timing)[0] for timing in timings])
        for _ in range(30):
            errors, slopes = map(np.array, zip(*map(self._linearise, timings), strict=True))
            weights = np.minimum(1, _SURPRISE * _NOISE / (np.abs(errors) + 1e-9)) / _NOISE**2
            curvature = precision + slopes.T * weights @ slopes
            pull = slopes.T @ (weights * errors) + precision @ (self._guess - self._mean)
            step = np.linalg.solve(curvature, pull)
            self._mean += 0.7 * step / max(1, np.abs(step).max())
        self._covariance = np.linalg.inv(curvature) + _UNLIKE_SERVING * self._doubt

    def refine(self, timing: Timing) -> None:
        error, slopes = self._linearise(timing)
        covariance = self._covariance
        covariance += _FORGETTING * (self._doubt - covariance)
        covariance[-1, -1] += _PACE_DRIFT**2
        variance = slopes @ covariance @ slopes + _NOISE**2
        limit = _SURPRISE * math.sqrt(variance)
        before, is_same_width = self._surprises[timing.width], timing.width == self._last_width
        self._surprises[timing.width] = error if abs(error) > limit else 0.0
        self._last_width = timing.width
        if abs(error) > limit and error * before <= 0:
            return  # One alone may be a hiccup.
        if abs(error) > limit and is_same_width:
            self._mean[-1] += min(error, before, key=abs)
            return
        spread = covariance @ slopes
        variance *= max(1, abs(error) / limit)
        self._mean += spread * (error / variance)
        covariance -= np.outer(spread, spread / variance)

    def _linearise(self, timing: Timing) -> tuple[float, Array]:
        """By how much the timing's logarithm exceeds the model's, and the model's gradient."""
        place, slopes = self._widths.index(timing.width), np.zeros_like(self._mean)
        terms = self._amounts(timing.load)[place] * np.exp(self._mean[:_SIZE])
        total = terms.sum()
        slopes[:_SIZE], slopes[_SIZE + place], slopes[-1] = terms / total, 1, 1
        return math.log(timing.seconds / total) - self._mean[_SIZE + place] - self._mean[-1], slopes

    def _amounts(self, load: Load) -> Array:
        sizes = load.requests, load.requests > self._graph_limit, load.is_sampling
        fixed, each_cached = _amounts(self._widths, *sizes)
        return fixed + load.cached * each_cached


@cache
def _amounts(widths: tuple[int, ...], requests: int, is_eager: bool, is_sampling: bool) -> Array:
    """[2, widths, terms]: how much of each term a step has, and how much for each cached token."""
    amounts, spans = np.zeros((2, len(widths), _SIZE)), np.diff(_KNOTS, append=np.inf)
    for fixed, each_cached, width in zip(*amounts, widths, strict=True):
        tokens, drafts = requests * width, width > 1
        fixed[:5] = 1, requests, is_eager, drafts, drafts * requests
        each_cached[5:8] = 1, width - 1, drafts
        fixed[8:] = is_sampling * tokens, *np.clip(tokens - _KNOTS, 0, spans)
    return amounts
