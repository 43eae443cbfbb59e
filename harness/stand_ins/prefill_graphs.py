"""Our recordings under SGLang's prefill graph runner, with attention as an eager break."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as prefill
from sglang.srt.model_executor.runner_backend import breakable_cuda_graph_backend as stock
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    breakable_cuda_graph,
)
from torch.utils._pytree import tree_leaves

from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.host.adapters.cpu.graph_backend import ReplayBackend
from sglang_lilicorr.kernels.launch import kernel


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
            return tree_leaves(outputs, is_leaf=torch.is_tensor)

        forward_fn()
        self._graphs[shape_key] = record(run), outputs[0]


def install():
    eager_break = breakable_cuda_graph._EagerOnGraphCallable
    eager_break.__call__ = kernel(eager_break.__call__)
    prefill.resolve_prefill_backend = BreakableReplays
    prefill.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    prefill.get_or_create_global_graph_capture_stream = lambda: None
