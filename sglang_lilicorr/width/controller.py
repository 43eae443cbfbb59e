"""The width of each step: it times the steps for the policy, and logs what was chosen."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from sglang_lilicorr.interfaces import Batch, Ranks, Request, is_greedy, is_salted
from sglang_lilicorr.kernels.events import Event
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.width.costs import Load, Timing
from sglang_lilicorr.width.policy import LUCK_SPREAD, WidthPolicy

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    """It lasts until the next forward starts, so its time includes the scheduler's."""

    load: Load
    width: int
    start: Event
    nodes: Tensor | None = None
    unsalted: Sequence[int] = ()
    """The rows of `nodes` that the policy may learn from."""
    end: Event | None = None
    is_timed: bool = False


class WidthController:
    def __init__(
        self, widths: Sequence[int], log_interval: int, ranks: Ranks, device: str, graph_limit: int
    ) -> None:
        self._widths = widths
        self._log_interval = log_interval
        self._ranks, self._device = ranks, device
        self._decides = len(widths) > 1 and ranks.is_leader
        self.policy = WidthPolicy(widths, graph_limit, LUCK_SPREAD)
        self._pending: deque[_Step] = deque()
        self._now = Event(device)
        self.steps: Counter[int] = Counter()
        self._logged: Counter[int] = Counter()
        self.most_common = widths[-1]
        """The commonest width of the last log interval."""

    def poll(self, batch: Batch) -> None:
        """A forward starts, which ends the step before it."""
        if not self._decides:
            return
        self._now = Event(self._device)
        if self._pending and self._pending[-1].end is None:
            self._pending[-1].end = self._now
            # Before a prefill, the scheduler has had other work.
            self._pending[-1].is_timed = not (
                batch.after_idle_gap or batch.forward_mode.is_extend()
            )
        while self._pending and (end := self._pending[0].end) and end.has_passed():
            step = self._pending.popleft()
            if step.is_timed:
                seconds = step.start.seconds_until(end)
                self.policy.record_timing(Timing(step.load, step.width, seconds))
            if step.nodes is not None:
                paths = step.nodes.tolist()
                drafts = [node for row in step.unsalted for node in paths[row] if node]
                load = step.load._replace(requests=len(step.unsalted))
                self.policy.record_accepted(load, step.width, drafts)

    def choose(self, batch: Batch, may_draft: bool) -> int:
        """Under DP attention, the group with the most requests chooses for all."""
        width, load = self._widths[0], None
        if self._decides and batch.reqs:
            cached = sum(req.kv.kv_committed_len for req in batch.reqs)
            ending = sum(map(_is_ending, batch.reqs))
            load = Load(len(batch.reqs), cached, not is_greedy(batch), ending)
            width = self.policy.choose(load) if may_draft else 1
        if len(self._widths) > 1:
            width = self._ranks.agree(width, votes=load.requests if load else 0)
        if load:
            self._pending.append(_Step(load, width, self._now))
        self._count(width)
        return width

    def restart_clock(self) -> None:
        """The step's work so far was owed by earlier ones."""
        if self._decides:
            self._pending[-1].start = Event(self._device)

    def observe(self, reqs: Sequence[Request], accepted: AcceptResult) -> None:
        """What a salted request accepts must not show in the widths of other requests' steps."""
        unsalted = [row for row, req in enumerate(reqs) if not is_salted(req)]
        if self._decides and unsalted:
            self._pending[-1].unsalted = unsalted
            self._pending[-1].nodes = accepted.nodes.to("cpu", non_blocking=True)

    def _count(self, width: int) -> None:
        self.steps[width] += 1
        if self.steps.total() % self._log_interval == 0:
            lately, self._logged = (self.steps - self._logged).most_common(), self.steps.copy()
            self.most_common = lately[0][0]
            if self._decides:
                counts = ", ".join(f"{width}: {count}" for width, count in lately)
                logger.info("LILICORR steps by width, %s", counts)


def _is_ending(req: Request) -> bool:
    """True if one more token will do, once overlap scheduling has added the step before."""
    limit = req.sampling_params.max_new_tokens
    return limit is not None and len(req.output_ids) + 2 >= limit
