"""Warns once if the drafter is nearly always wrong, as it is when it does not fit the target.

The accepted length would not show that clearly, since lookup still gets drafts accepted and
automatic width stops drafting.
"""

import logging
from collections import deque
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from sglang_lilicorr.interfaces import Ranks, Request
from sglang_lilicorr.kernels.events import Event
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.calibration import Edges

logger = logging.getLogger(__name__)

TRIES = 200
"""The drafter is judged each time that this many more of its drafts have been counted."""
_MIN_HIT_RATE = 0.08


class _PendingHits(NamedTuple):
    hits: Tensor
    is_fair: list[bool]
    """For each request, whether a sound drafter could be expected to predict it."""
    copied: Event


class AcceptanceMonitor:
    """Counts how often the backbone's best first token is the one that the target draws."""

    def __init__(self, config: SpeculativeConfig, ranks: Ranks, device: str) -> None:
        self._device = device
        self._check_command = config.check_command
        self._pending: deque[_PendingHits] = deque()
        self._hits: list[bool] = []
        self._is_watching = ranks.is_leader

    def observe(self, reqs: list[Request], edges: Edges, accepted: AcceptResult) -> None:
        """Compare the two tokens on the device, and start copying the result to the host."""
        if not self._is_watching:
            return
        # No drafter can predict a request with a high temperature or a grammar.
        is_fair = [req.sampling_params.temperature <= 1 and not req.grammar for req in reqs]
        hits = (edges.tokens[:, 0, 0] == accepted.tokens[:, 0]).to("cpu", non_blocking=True)
        self._pending.append(_PendingHits(hits, is_fair, Event(self._device)))

    def poll(self) -> None:
        """Count the results that have reached the host, and judge once there are enough."""
        while self._pending and self._pending[0].copied.has_passed():
            step = self._pending.popleft()
            self._hits += compress(step.hits.tolist(), step.is_fair)
        if not self._is_watching or len(self._hits) < TRIES:
            return
        hit_rate = sum(self._hits) / len(self._hits)
        if hit_rate < _MIN_HIT_RATE:
            self._is_watching = False
            logger.warning(
                "LILICORR's acceptance stays near one token a step: the drafter's first token was "
                "right in only %.0f%% of its last %d drafts. The output is still exact, but the "
                "drafter gives no speed-up. To find the cause, run: %s",
                100 * hit_rate,
                len(self._hits),
                self._check_command,
            )
        self._hits.clear()
