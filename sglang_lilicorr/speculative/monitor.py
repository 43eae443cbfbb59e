"""One warning when the drafter is nearly always wrong. Lookup and pauses would hide that."""

import logging
from collections import deque
from typing import Any

from torch import Tensor

from sglang_lilicorr.host.v0_5 import ranks
from sglang_lilicorr.speculative.events import record_event

logger = logging.getLogger(__name__)

_TRIES, _LEAST_SHARE = 200, 0.08


class Watch:
    def __init__(self, server_args: Any, device: str) -> None:
        self._device = device
        self._command = f"lilicorr check --model-path {server_args.model_path}"
        if drafter := server_args.speculative_draft_model_path:
            self._command += f" --draft-model-path {drafter}"
        self._pending: deque[tuple[Tensor, list[bool], Any]] = deque()
        self._hits: list[bool] = []
        self._is_watching = ranks.is_leader()

    def saw(self, reqs: list[Any], guesses: Tensor, picks: Tensor) -> None:
        """Each request's first drafted token and the target's."""
        if self._is_watching:
            # No drafter can follow a hot sampler or a grammar.
            fair = [req.sampling_params.temperature <= 1 and not req.grammar for req in reqs]
            hits = (guesses == picks).to("cpu", non_blocking=True)
            self._pending.append((hits, fair, record_event(self._device)))

    def read(self) -> None:
        while self._pending and self._pending[0][-1].query():
            hits, fair, _ = self._pending.popleft()
            self._hits += [hit for hit, counts in zip(hits.tolist(), fair, strict=True) if counts]
        if self._is_watching and len(self._hits) >= _TRIES:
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
