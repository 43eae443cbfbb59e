"""One warning when the drafter is nearly always wrong. Lookup and pauses would hide that."""

import logging
from collections import deque

from torch import Tensor

from sglang_lilicorr.interfaces import Ranks, Request
from sglang_lilicorr.kernels.events import Event
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.calibration import Edges

logger = logging.getLogger(__name__)

TRIES, _LEAST_SHARE = 200, 0.08


class AcceptanceMonitor:
    def __init__(self, config: SpeculativeConfig, ranks: Ranks, device: str) -> None:
        self._device, self._command = device, config.check_command
        self._pending: deque[tuple[Tensor, list[bool], Event]] = deque()
        self._hits: list[bool] = []
        self._is_watching = ranks.is_leader

    def observe(self, reqs: list[Request], edges: Edges, accepted: AcceptResult) -> None:
        """Compare the backbone's best first token with the target's."""
        if self._is_watching:
            # No drafter can follow a hot sampler or a grammar.
            fair = [req.sampling_params.temperature <= 1 and not req.grammar for req in reqs]
            hits = (edges.tokens[:, 0, 0] == accepted.tokens[:, 0]).to("cpu", non_blocking=True)
            self._pending.append((hits, fair, Event(self._device)))

    def poll(self) -> None:
        while self._pending and self._pending[0][-1].has_passed():
            hits, fair, _ = self._pending.popleft()
            self._hits += [hit for hit, counts in zip(hits.tolist(), fair, strict=True) if counts]
        if self._is_watching and len(self._hits) >= TRIES:
            if (share := sum(self._hits) / len(self._hits)) < _LEAST_SHARE:
                self._is_watching = False
                logger.warning(
                    "LILICORR's acceptance stays near one: the drafter's first token was right in "
                    "%.0f%% of its last %d drafts. The output is exact. To find the cause, run: %s",
                    100 * share,
                    len(self._hits),
                    self._command,
                )
            self._hits.clear()
