"""Gives SGLang's graph runner recordings of operator calls in place of CUDA graphs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.host.compat.installed import names


class ReplayBackend(names.GraphBackend):
    """Keeps a recorded forward for each batch shape, with the output that its replay overwrites."""

    def __init__(self, _runner: ModelRunner, enable_memory_saver: bool = False) -> None:
        self._graphs: dict[Hashable, tuple[Callable[[], None], object]] = {}

    def capture_session(self, _stream: object) -> AbstractContextManager[None]:
        return torch.no_grad()

    def replay_session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture_one(
        self,
        shape_key: Hashable,
        forward_fn: Callable[[], object],
        capture_inputs: object = None,
        post_warmup_hook: Callable[[], None] | None = None,
    ) -> None:
        if not self._graphs:
            # Warm up once, so that no graph records the work that a model does on first use.
            forward_fn()
            if post_warmup_hook is not None:
                post_warmup_hook()
        output: object = None

        def run() -> list[Tensor]:
            nonlocal output
            output = forward_fn()
            return [value for value in vars(output).values() if isinstance(value, Tensor)]

        replay = record(run)
        self._graphs[shape_key] = replay, output

    def can_run(self, _forward_batch: ForwardBatch, shape_key: Hashable) -> bool:
        return shape_key in self._graphs

    @torch.no_grad()
    def replay(
        self, shape_key: Hashable, _forward_batch: ForwardBatch, **_kwargs: object
    ) -> object:
        replay, output = self._graphs[shape_key]
        replay()
        return output

    def cleanup(self) -> None:
        self._graphs.clear()
