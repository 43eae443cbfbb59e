"""Times steps when the server starts: as many of the most informative as fit in a few seconds."""

from collections.abc import Callable, Sequence

from sglang_lilicorr.width.costs import Load, StepCosts, Timing

SECONDS = 8.0
"""The time budget of a profile."""
_SHORT_CONTEXT = 128
_LONG_CONTEXT = 2048


def profile(
    time_step: Callable[[Load, int], float],
    costs: StepCosts,
    widths: Sequence[int],
    largest: Load,
    from_leader: Callable[[int], int],
) -> list[Timing]:
    """Fit `costs` to timed steps, and return their timings.

    `time_step` runs one step at a load and a width, and returns its seconds. `largest` holds the
    largest batch size and the longest context of one request. `from_leader` replaces a number by
    the first rank's, because all ranks must run the same steps though their clocks differ.
    """
    timings: list[Timing] = []
    seconds_left = SECONDS
    for load, width in _steps_by_priority(widths, largest):
        expected = costs.seconds(load)[widths.index(width)] if timings else 0.0
        # A step is skipped unless its two runs are expected to fit with room to spare.
        if not from_leader(int(3 * expected < seconds_left)):
            continue
        runs = [time_step(load, width)]
        # The first step of a shape may compile or allocate, so it is repeated if there is time.
        if from_leader(int(2 * runs[0] < seconds_left)):
            runs.append(time_step(load, width))
        seconds_left -= sum(runs)
        timings.append(Timing(load, width, min(runs)))
        costs.fit(timings)
    return timings


def _steps_by_priority(widths: Sequence[int], largest: Load) -> list[tuple[Load, int]]:
    """List the loads and widths to time. Cheap steps that each reveal a new cost come first."""

    def step(
        requests: int, width: int, context: int = _SHORT_CONTEXT, is_sampling: bool = False
    ) -> tuple[Load, int]:
        requests = min(requests, largest.requests)
        return Load(requests, requests * min(context, largest.cached), is_sampling), width

    narrow = widths[1]
    middle = widths[len(widths) // 2]
    widest = widths[-1]
    steps = [step(1, 1), step(1, widest), step(1, middle), step(4, 1), step(4, middle)]
    steps += [step(16, 1), step(16, narrow), step(1, narrow)]
    steps += [step(1, widest, is_sampling=True)]
    steps += [step(1, 1, _LONG_CONTEXT), step(1, widest, _LONG_CONTEXT)]
    for requests in (largest.requests, 16, 4, 1):
        steps += [step(requests, width) for width in (1, widest, *widths)]
    steps += [step(16, width, _LONG_CONTEXT) for width in (1, middle, widest)]
    return list(dict.fromkeys(steps))
