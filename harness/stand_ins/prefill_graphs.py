"""Our recordings under SGLang's prefill graph runner, with attention as an eager break."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as prefill
from sglang.srt.model_executor.runner_backend import breakable_cuda_graph_backend as stock
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    breakable_cuda_graph,
)

from harness.servers.versions import BEFORE_1_0
from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.host import patching
from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend
from sglang_lilicorr.kernels.launch import kernel


def _tensors_in(value):
    """torch's own flattening would stop at SGLang's subclass of list for aux hidden states."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if torch.is_tensor(value) else []


class BreakableReplays(ReplayBackend, stock.BreakableCudaGraphBackend):
    @contextmanager
    def replay_session(self, _stream=None):
        with torch.no_grad(), stock.enable_breakable_cuda_graph():
            yield

    capture_session = replay_session

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        outputs = []

        def run():
            outputs.append(forward_fn())
            return _tensors_in(outputs)

        forward_fn()
        self._graphs[shape_key] = record(run), outputs[0]


class _Device(str):
    """SGLang 1.0 begins no capture of a prefill on a device that it finds equal to "cpu"."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return sys._getframe(1).f_code.co_name != "capture_prefill_graph" and str(self) == other


def _capture(original, *, model_runner, **kwargs):
    with patch.object(model_runner, "device", _Device("cpu")):
        return original(model_runner=model_runner, **kwargs)


def install():
    if not BEFORE_1_0:
        target = "model_executor.model_runner_components.cuda_graph_setup.capture_prefill_graph"
        patching.install([patching.patch(target, remove_when="The test ends.")(_capture)])
    eager_break = breakable_cuda_graph._EagerOnGraphCallable
    eager_break.__call__ = kernel(eager_break.__call__)
    prefill.resolve_prefill_backend = BreakableReplays
    prefill.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    prefill.get_or_create_global_graph_capture_stream = lambda: None
