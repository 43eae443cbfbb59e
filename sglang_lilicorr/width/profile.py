"""Which steps to time at start: the most telling ones that fit in a few seconds."""

from collections.abc import Callable, Sequence

from sglang_lilicorr.width.costs import Load, StepCosts, Timing

SECONDS = 8.0
_SHORT, _LONG = 128, 2048
"""A request's cached tokens."""


def profile(
    time_step: Callable[[Load, int], float],
    costs: StepCosts,
    widths: Sequence[int],
    most: Load,
    agreed: Callable[[int], int],
) -> list[Timing]:
    """`most` has the largest batch and the longest request. `agreed` gives the leader's number."""
    timings: list[Timing] = []
    left = SECONDS
    for load, width in _steps(widths, most):
        expected = costs.seconds(load)[widths.index(width)] if timings else 0.0
        if agreed(int(3 * expected < left)):
            tries = [time_step(load, width)]  # A shape's first step may compile or allocate.
            if agreed(int(2 * tries[0] < left)):
                tries.append(time_step(load, width))
            left -= sum(tries)
            timings.append(Timing(load, width, min(tries)))
            costs.fit(timings)
    return timings


def _steps(widths: Sequence[int], most: Load) -> list[tuple[Load, int]]:
    def step(requests: int, width: int, length: int = _SHORT) -> tuple[Load, int]:
        requests = min(requests, most.requests)
        return Load(requests, requests * min(length, most.cached)), width

    narrow, middle, widest = widths[1], widths[len(widths) // 2], widths[-1]
    steps = [step(1, 1), step(1, widest), step(1, middle), step(4, 1), step(4, middle)]
    steps += [step(16, 1), step(16, narrow), step(1, narrow)]
    steps += [(step(1, widest)[0]._replace(is_sampling=True), widest)]
    steps += [step(1, 1, _LONG), step(1, widest, _LONG)]
    for requests in (most.requests, 16, 4, 1):
        steps += [step(requests, width) for width in (1, widest, *widths)]
    steps += [step(16, width, _LONG) for width in (1, middle, widest)]
    return list(dict.fromkeys(steps))
