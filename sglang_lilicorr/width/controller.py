"""Connects the width policy to the speculative step.

The host never waits for the device here. A step's time and accepted nodes are queued, and reach
the policy at the start of a later forward, once the device has finished that step.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from sglang_lilicorr.interfaces import Batch, Ranks, Request, is_salted
from sglang_lilicorr.kernels.events import Event
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.width.costs import Load, StepSeconds, Timing
from sglang_lilicorr.width.counts import StepCounts
from sglang_lilicorr.width.policy import LUCK_SPREAD, WidthPolicy
from sglang_lilicorr.width.reasons import Choice, Reason
from sglang_lilicorr.width.vote import WidthVote

_STEPS_PER_ESTIMATE = 8
"""The metrics reuse the cost model's times for so many steps of a like batch, to save host time."""


@dataclass
class _PendingStep:
    """Holds what is known of a step that the policy has not yet been told about."""

    load: Load
    width: int
    start: Event
    accepted_nodes: Tensor | None = None
    unsalted_rows: Sequence[int] = ()
    """The rows of `accepted_nodes` that the policy may learn from."""
    end: Event | None = None
    """The start of the next forward, so that a step's time includes the scheduler's work."""
    is_timed: bool = False
    side_work: tuple[Event, bool] | None = None
    """If other work came before `start`: when it began, and whether it was a window's duel."""


class WidthController:
    """Chooses each decode step's width, and measures the steps for the policy and the metrics."""

    def __init__(
        self,
        widths: Sequence[int],
        log_interval: int,
        ranks: Ranks,
        device: str,
        speculates: Callable[[Request], bool],
    ) -> None:
        """`speculates` tells whether a request wants drafts."""
        self._widths = widths
        self._device = device
        self._speculates = speculates
        self._decides = len(widths) > 1 and ranks.is_leader
        self.policy = WidthPolicy(widths, LUCK_SPREAD)
        self.max_width = widths[-1]
        """The operator's cap."""
        self._max_voted_width = widths[-1]
        self._choices = [Choice(width, reason) for width in widths for reason in Reason]
        """A ballot names a choice by its index here."""
        self._narrowest = self._choices[0]
        self._vote = WidthVote(ranks, 0) if len(widths) > 1 and ranks.count > 1 else None
        self._voted = self._narrowest
        self._choice = self._narrowest
        self._running: list[Request] = []
        """With several ranks, the requests that the next decode step is expected to have."""
        self._pending: deque[_PendingStep] = deque()
        self._forward_start = Event(device)
        self.counts = StepCounts(widths[-1], log_interval, is_logged=self._decides)
        self._latest: tuple[Load, Choice] | None = None
        """The latest step in which a draft could have helped some request."""
        self._estimates: list[tuple[int, list[float]]] = []
        """For each step that may still reuse them, a batch size and the seconds of each width."""
        self._uncounted_seconds = 0.0
        """The time of side work that `step_seconds` has not handed on yet."""
        self._search_seconds = 0.0

    def cap(self, max_width: int, is_on_all_ranks: bool = True) -> None:
        """Take no step wider than `max_width`, which must be one of the widths.

        If all ranks make this call between the same two forwards, the cap also overrules the vote
        that is under way. Otherwise it acts only through later ballots, lest the ranks disagree.
        """
        self.max_width = max_width
        self.policy.cap(max_width)
        if is_on_all_ranks:
            self._max_voted_width = max_width

    def poll(self, batch: Batch) -> None:
        """Mark the start of a forward. Call this on every rank, before a prefill too."""
        if self._decides:
            self._report_finished_steps(batch)
        if self._vote is not None:
            choice, votes = self._ballot(batch)
            self._voted = self._choices[self._vote.exchange(self._choices.index(choice), votes)]

    def choose(self, batch: Batch) -> int:
        """Return this step's width. Several ranks have voted on it during the previous forward."""
        load = _load_of(batch.reqs) if self._decides and batch.reqs else None
        if self._vote is not None:
            choice = _capped(self._voted, self._max_voted_width)
            self._running = list(batch.reqs)  # An idle group must stop voting for its last batch.
        else:
            choice = self._choice_for(batch.reqs, load) if load else self._narrowest
        if load:
            self._pending.append(_PendingStep(load, choice.width, self._forward_start))
            if load.ending < load.requests:
                self._latest = load, choice
        self.counts.add(choice)
        self._choice = choice
        return choice.width

    def is_held_back(self) -> bool:
        """True if this step has no draft for a reason other than the drafter, such as the load."""
        return self._choice.width == 1 and self._choice.reason is not Reason.CHOSEN

    def step_seconds(self) -> StepSeconds | None:
        """Return this step's estimated times, on a rank that has a cost model.

        The model knows nothing of side work, so the time measured for that lately is added.
        """
        if not self._decides:
            return None
        step = self._pending[-1]
        if not self._estimates or self._estimates[-1][0] != step.load.requests:
            estimate = step.load.requests, self.policy.costs.seconds(step.load).tolist()
            self._estimates = [estimate] * _STEPS_PER_ESTIMATE
        _, seconds = self._estimates.pop()
        spent = seconds[self._widths.index(step.width)] + self._uncounted_seconds
        self._uncounted_seconds = 0.0
        return StepSeconds(spent, seconds[0])

    def restart_clock(self, is_duel: bool) -> None:
        """Count this step's work so far as side work, because it is not the width's cost."""
        if self._decides:
            step = self._pending[-1]
            step.side_work = step.start, is_duel
            step.start = Event(self._device)

    def observe(self, reqs: Sequence[Request], accepted: AcceptResult) -> None:
        """Start copying this step's accepted nodes to the host, for the policy to learn from.

        Salted requests are left out: what they accept must not show in the widths of other steps.
        """
        unsalted_rows = [row for row, req in enumerate(reqs) if not is_salted(req)]
        if self._decides and unsalted_rows:
            step = self._pending[-1]
            step.unsalted_rows = unsalted_rows
            step.accepted_nodes = accepted.nodes.to("cpu", non_blocking=True)

    def report(self) -> dict[str, object]:
        """Return the fields about widths under `lilicorr` in /server_info."""
        return {
            "widths": list(self._widths),
            "max_width": self.max_width,
            **self.counts.report(),
            "window_search_seconds": self._search_seconds,
            "latest_step": self._latest and self._explain(*self._latest),
        }

    def _explain(self, load: Load, choice: Choice) -> dict[str, object]:
        speedups = self.policy.expected_speedups(load)
        return {
            "requests": load.requests,
            "width": choice.width,
            "reason": choice.reason.value,
            "expected_speedups": dict(zip(map(str, self._widths), speedups, strict=True)),
        }

    def _choice_for(self, reqs: Sequence[Request], load: Load) -> Choice:
        if self.max_width == 1:
            return Choice(1, Reason.CAPPED)
        if not any(map(self._speculates, reqs)):
            return Choice(1, Reason.OPTED_OUT)
        width = self.policy.choose(load)
        return _capped(Choice(width, self.policy.reason_for(load, width)), self.max_width)

    def _ballot(self, batch: Batch) -> tuple[Choice, int]:
        """Return a choice for the next step, and its votes.

        Each request is a vote, so under DP attention the busiest group chooses for all groups.
        """
        if not self._decides:
            return self._narrowest, 0
        # A prefill's requests join those that were running.
        earlier = [] if batch.forward_mode.is_decode() else self._running
        reqs = dict.fromkeys([*earlier, *batch.reqs])
        self._running = [req for req in reqs if not (req.finished() or req.is_retracted)]
        if not self._running:
            return self._narrowest, 0
        return self._choice_for(self._running, _load_of(self._running)), len(self._running)

    def _report_finished_steps(self, batch: Batch) -> None:
        self._forward_start = Event(self._device)
        if self._pending and self._pending[-1].end is None:
            previous = self._pending[-1]
            previous.end = self._forward_start
            # If the scheduler idled or prepared a prefill meanwhile, that time is not the step's.
            previous.is_timed = not (batch.after_idle_gap or batch.forward_mode.is_extend())
        while self._pending and (end := self._pending[0].end) and end.has_passed():
            self._report(self._pending.popleft(), end)

    def _report(self, step: _PendingStep, end: Event) -> None:
        if step.side_work is not None:
            began, is_duel = step.side_work
            side_seconds = began.seconds_until(step.start)
            self._uncounted_seconds += side_seconds
            self._search_seconds += side_seconds * is_duel
        if step.is_timed:
            seconds = step.start.seconds_until(end)
            self.policy.record_timing(Timing(step.load, step.width, seconds))
        if step.accepted_nodes is not None:
            paths = step.accepted_nodes.tolist()
            # Node 0 is the root, and also pads a path, so it is never an accepted draft.
            drafts = [node for row in step.unsalted_rows for node in paths[row] if node]
            load = step.load._replace(requests=len(step.unsalted_rows))
            self.policy.record_accepted(load, step.width, drafts)


def _capped(choice: Choice, max_width: int) -> Choice:
    is_capped = choice.width > max_width or max_width == 1
    return Choice(max_width, Reason.CAPPED) if is_capped else choice


def _load_of(reqs: Sequence[Request]) -> Load:
    return Load(
        requests=len(reqs),
        cached=sum(req.kv.kv_committed_len for req in reqs),
        # SGLang turns temperature 0 into `top_k` 1.
        is_sampling=any(req.sampling_params.top_k != 1 for req in reqs),
        ending=sum(map(_is_ending, reqs)),
    )


def _is_ending(req: Request) -> bool:
    """True if this step's first token reaches the request's limit, so a draft cannot help it."""
    limit = req.sampling_params.max_new_tokens
    # Under overlap scheduling, `output_ids` also lacks at least one token of the previous step.
    return limit is not None and len(req.output_ids) + 2 >= limit
