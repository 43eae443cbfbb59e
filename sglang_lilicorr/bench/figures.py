"""From turns to figures."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import t

from sglang_lilicorr.bench.load import Turn

ENOUGH_BATCHES = 4
Rounds = Sequence[Sequence[Turn]]
"""For each repeat, a turn for each batch of prompts."""


def totals(rounds: Rounds) -> dict[str, float]:
    """`tokens` and `seconds` are those of one repeat."""
    turns = [turn for one in rounds for turn in one]
    replies = [reply for turn in turns for reply in turn.replies]
    tokens, seconds = sum(turn.tokens for turn in turns), sum(turn.seconds for turn in turns)
    return {
        "tokens": round(tokens / len(rounds)),
        "seconds": seconds / len(rounds),
        "tokens_a_second": tokens / seconds,
        "tokens_a_step": (tokens - len(replies)) / max(sum(one.steps for one in replies), 1),
    }


def latencies(rounds: Rounds) -> dict[str, float]:
    """Percentiles over the requests, in seconds. Between tokens, each request counts its mean."""
    replies = [reply for one in rounds for turn in one for reply in turn.replies]
    kinds = {
        "first_token": [reply.first_seconds for reply in replies],
        "between_tokens": [one.later_seconds / max(len(one.answer) - 1, 1) for one in replies],
    }
    return {
        f"{kind}_p{rank}": float(np.percentile(values, rank))
        for kind, values in kinds.items()
        for rank in (50, 95)
    }


def ratio(own: Rounds, other: Rounds) -> dict[str, float | None]:
    """Of tokens a second, with a 95% jackknife interval over the paired turns.

    With enough batches, each is left out with its repeats, so the interval covers the choice of
    prompts. Otherwise it covers only the timing.
    """
    pairs = np.array([[[(x.tokens, x.seconds) for x in one] for one in r] for r in (own, other)])
    parts = pairs.sum(1) if pairs.shape[2] >= ENOUGH_BATCHES else pairs.reshape(2, -1, 2)
    whole, count = parts.sum(1, keepdims=True), parts.shape[1]
    value = float(whole[0, 0, 0] / whole[0, 0, 1] * whole[1, 0, 1] / whole[1, 0, 0])
    if count == 1:
        return {"ratio": value, "low": None, "high": None}
    speeds = np.log(whole - parts) @ [1, -1]
    margin = t.ppf(0.975, count - 1) * math.sqrt((count - 1) * np.var(speeds[0] - speeds[1]))
    return {"ratio": value, "low": value / math.exp(margin), "high": value * math.exp(margin)}
