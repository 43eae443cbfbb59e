"""Throughput, latency and speed-up, computed from timed turns."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import t as student_t

from sglang_lilicorr.bench.load import Turn

_ENOUGH_BATCHES = 4
"""With at least this many batches, an interval can also cover the choice of prompts."""

Repeats = Sequence[Sequence[Turn]]
"""A system's turns on one workload: for each repeat, one turn for each batch of prompts."""


class Totals(TypedDict):
    """A system's throughput. `tokens` and `seconds` are the means of one repeat."""

    tokens: int
    seconds: float
    tokens_a_second: float
    tokens_a_step: float


class Ratio(TypedDict):
    """One system's speed over another's, with a 95% interval unless there was only one turn."""

    ratio: float
    low: float | None
    high: float | None


def totals(repeats: Repeats) -> Totals:
    turns = [turn for repeat in repeats for turn in repeat]
    replies = [reply for turn in turns for reply in turn.replies]
    tokens = sum(turn.tokens for turn in turns)
    seconds = sum(turn.seconds for turn in turns)
    steps = sum(reply.steps for reply in replies)
    decoded = tokens - len(replies)  # Each answer's first token comes from the prefill.
    return {
        "tokens": round(tokens / len(repeats)),
        "seconds": seconds / len(repeats),
        "tokens_a_second": tokens / seconds,
        "tokens_a_step": decoded / max(steps, 1),
    }


def latencies(repeats: Repeats) -> dict[str, float]:
    """The median and the 95th percentile over the requests, in seconds.

    For the time between tokens, each request contributes its mean.
    """
    replies = [reply for repeat in repeats for turn in repeat for reply in turn.replies]
    samples = {
        "first_token": [reply.first_seconds for reply in replies],
        "between_tokens": [
            reply.later_seconds / max(len(reply.answer) - 1, 1) for reply in replies
        ],
    }
    return {
        f"{kind}_p{percentile}": float(np.percentile(values, percentile))
        for kind, values in samples.items()
        for percentile in (50, 95)
    }


def ratio(system: Repeats, baseline: Repeats) -> Ratio:
    """The ratio of tokens a second, with a jackknife interval over the paired turns.

    With enough batches, the jackknife leaves out one batch at a time with all its repeats, so the
    interval covers the choice of prompts. Otherwise it leaves out single turns, and covers only
    the noise in the timing.
    """
    # The shape is [repeats, batches, 2 systems, 2], and the last axis is (tokens, seconds).
    turns = np.stack([_tokens_and_seconds(system), _tokens_and_seconds(baseline)], axis=2)
    has_enough_batches = turns.shape[1] >= _ENOUGH_BATCHES
    return paired_ratio(turns.sum(axis=0) if has_enough_batches else turns.reshape(-1, 2, 2))


def paired_ratio(pairs: ArrayLike) -> Ratio:
    """The ratio of two systems' tokens a second, with a jackknife interval over the pairs.

    The shape is [pairs, 2 systems, 2], and the last axis is (tokens, seconds).
    """
    samples = np.asarray(pairs, dtype=float)
    count = len(samples)
    sums = samples.sum(axis=0)
    speeds = sums[:, 0] / sums[:, 1]
    value = float(speeds[0] / speeds[1])
    if count == 1:
        return {"ratio": value, "low": None, "high": None}

    without_each = sums - samples
    log_speeds = np.log(without_each[..., 0] / without_each[..., 1])
    standard_error = math.sqrt((count - 1) * np.var(log_speeds[:, 0] - log_speeds[:, 1]))
    factor = math.exp(student_t.ppf(0.975, count - 1) * standard_error)
    return {"ratio": value, "low": value / factor, "high": value * factor}


def _tokens_and_seconds(repeats: Repeats) -> list[list[tuple[int, float]]]:
    return [[(turn.tokens, turn.seconds) for turn in repeat] for repeat in repeats]
