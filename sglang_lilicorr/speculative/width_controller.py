"""The width of each step: what the policy is told, and what the server's log is."""

import logging
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from sglang.srt.runtime_context import get_observability
from torch import Tensor

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.width import Mode, WidthPolicy
from sglang_lilicorr.host.v0_5 import ranks
from sglang_lilicorr.speculative.events import record_event
from sglang_lilicorr.speculative.sampling.sampler import allows_rejection

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    """It lasts until the next forward starts, so its time includes the scheduler's."""

    policy: WidthPolicy
    mode: Mode
    requests: int
    start: Any
    nodes: Tensor | None = None
    end: Any = None
    is_timed: bool = False


class Pacer:
    def __init__(self, modes: list[Mode], force_sampled: bool, device: str) -> None:
        self._modes, self._force_sampled, self._device = modes, force_sampled, device
        self._trees = [mode for mode in modes if not mode.sampled]
        # Sampling changes both what a step costs and what it accepts.
        self._greedy, self._sampling = WidthPolicy(self._trees), WidthPolicy(modes)
        self._pending: deque[_Step] = deque()
        self._now: Any = None
        self.steps: Counter[Mode] = Counter()
        self._logged: Counter[Mode] = Counter()
        self.usual = self._trees[-1]
        """The commonest mode of the last log interval."""

    def tick(self, batch: Any) -> None:
        """A forward starts. Learn from the steps that the device has finished, without waiting."""
        if len(self._trees) == 1 or not ranks.is_leader():
            return
        self._now = record_event(self._device)
        if self._pending and self._pending[-1].end is None:
            self._pending[-1].end, self._pending[-1].is_timed = self._now, not batch.after_idle_gap
        while self._pending and self._pending[0].end.query():
            step = self._pending.popleft()
            if step.is_timed:
                seconds = step.start.elapsed_time(step.end) / 1000
                step.policy.timed(step.mode, step.requests, seconds)
            if step.nodes is not None:
                drafts = [node for node in step.nodes.flatten().tolist() if node]
                step.policy.accepted(step.mode, step.requests, drafts)

    def choose(self, batch: Any) -> Mode:
        may_sample = allows_rejection(batch)
        if self._force_sampled and may_sample:
            mode = next(mode for mode in self._modes if mode.sampled)
        elif len(self._trees) == 1:
            mode = self._trees[0]
        else:
            index = self._modes.index(self._ask(batch, may_sample)) if ranks.is_leader() else 0
            mode = self._modes[ranks.agree_on_host(index)]
        self._count(mode)
        return mode

    def saw(self, path: AcceptResult) -> None:
        if self._pending and self._pending[-1].end is None:
            self._pending[-1].nodes = path.nodes.to("cpu", non_blocking=True)

    def _ask(self, batch: Any, may_sample: bool) -> Mode:
        policy = self._greedy if batch.sampling_info.is_all_greedy else self._sampling
        mode = policy.choose(len(batch.reqs), may_sample)
        self._pending.append(_Step(policy, mode, len(batch.reqs), self._now))
        return mode

    def _count(self, mode: Mode) -> None:
        self.steps[mode] += 1
        if self.steps.total() % get_observability().decode_log_interval == 0:
            lately, self._logged = (self.steps - self._logged).most_common(), self.steps.copy()
            self.usual = lately[0][0]
            if len(self._modes) > 1 and ranks.is_leader():
                counts = ", ".join(f"{mode}: {count}" for mode, count in lately)
                logger.info("LILICORR steps by width, %s", counts)
