"""The width of each step: it times the steps for the policy, and logs what was chosen."""

import logging
from collections import Counter, deque
from dataclasses import dataclass

from torch import Tensor

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.width import Mode, WidthPolicy
from sglang_lilicorr.host.api import Batch, Ranks
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.speculative.events import Event

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    """It lasts until the next forward starts, so its time includes the scheduler's."""

    policy: WidthPolicy
    mode: Mode
    requests: int
    start: Event
    nodes: Tensor | None = None
    end: Event | None = None
    is_timed: bool = False


class WidthController:
    def __init__(self, config: SpeculativeConfig, ranks: Ranks, device: str) -> None:
        self._config, self._ranks, self._device = config, ranks, device
        self._trees = [mode for mode in config.modes if not mode.sampled]
        # Sampling changes both what a step costs and what it accepts.
        self._greedy, self._sampling = WidthPolicy(self._trees), WidthPolicy(config.modes)
        self._pending: deque[_Step] = deque()
        self._now = Event(device)
        self.steps: Counter[Mode] = Counter()
        self._logged: Counter[Mode] = Counter()
        self.usual = self._trees[-1]
        """The commonest mode of the last log interval."""

    def poll(self, batch: Batch) -> None:
        """A forward starts, which ends the step before it."""
        if len(self._trees) == 1 or not self._ranks.is_leader:
            return
        self._now = Event(self._device)
        if self._pending and self._pending[-1].end is None:
            self._pending[-1].end, self._pending[-1].is_timed = self._now, not batch.after_idle_gap
        while self._pending and (end := self._pending[0].end) and end.has_passed():
            step = self._pending.popleft()
            if step.is_timed:
                step.policy.timed(step.mode, step.requests, step.start.seconds_until(end))
            if step.nodes is not None:
                drafts = [node for node in step.nodes.flatten().tolist() if node]
                step.policy.accepted(step.mode, step.requests, drafts)

    def choose(self, batch: Batch, may_sample: bool) -> Mode:
        modes = self._config.modes
        if self._config.forces_sampled_chain and may_sample:
            mode = next(mode for mode in modes if mode.sampled)
        elif len(self._trees) == 1:
            mode = self._trees[0]
        else:
            index = modes.index(self._ask(batch, may_sample)) if self._ranks.is_leader else 0
            mode = modes[self._ranks.tp_broadcast_on_host(index)]
        self._count(mode)
        return mode

    def observe(self, accepted: AcceptResult) -> None:
        if self._pending and self._pending[-1].end is None:
            self._pending[-1].nodes = accepted.nodes.to("cpu", non_blocking=True)

    def _ask(self, batch: Batch, may_sample: bool) -> Mode:
        policy = self._greedy if batch.sampling_info.is_all_greedy else self._sampling
        mode = policy.choose(len(batch.reqs), may_sample)
        self._pending.append(_Step(policy, mode, len(batch.reqs), self._now))
        return mode

    def _count(self, mode: Mode) -> None:
        self.steps[mode] += 1
        if self.steps.total() % self._config.log_interval == 0:
            lately, self._logged = (self.steps - self._logged).most_common(), self.steps.copy()
            self.usual = lately[0][0]
            if len(self._config.modes) > 1 and self._ranks.is_leader:
                counts = ", ".join(f"{mode}: {count}" for mode, count in lately)
                logger.info("LILICORR steps by width, %s", counts)
