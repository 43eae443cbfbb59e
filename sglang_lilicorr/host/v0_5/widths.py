"""The target's attention and graphs at each width. SGLang makes the widest, and we the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    _build_backend_from_str,
)
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.v0_5.block_forward import Graphs


class Widths:
    """SGLang's backends are built for one width. Ours share their large buffers."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._added: dict[int, tuple[AttentionBackend, Graphs]] = {}

    def add(self, width: int, backend_name: str, widest: Graphs, is_decode: bool) -> None:
        """`widest` is SGLang's own graph runner, unless graphs are off."""
        runner, graphs = self._runner, self._runner.decode_cuda_graph_runner
        with get_spec().override(speculative_num_draft_tokens=width):
            backend = _build_backend_from_str(
                model_runner=runner, backend_str=backend_name, init_new_workspace=False
            )
            if is_decode and backend_name == "triton" and (runner.sliding_window_size or 0) > 0:
                # Its decode counts a token's own key in the window, and so sees one too few.
                getattr(backend, "full_attn_backend", backend).sliding_window_size += 1
            runner.kv_index_translator.bind_and_verify_backends([backend])
            for name in ("prefill_attention_backend_str", "decode_attention_backend_str"):
                setattr(backend, name, backend_name)
            if widest is not None:
                kind = _for_plain_decoding(type(widest)) if is_decode else type(widest)
                with self._using(backend, None):
                    graphs = kind(runner)
        self._added[width] = backend, graphs

    @contextmanager
    def at(self, width: int) -> Iterator[None]:
        own = self._runner.attn_backend, self._runner.decode_cuda_graph_runner
        with self._using(*self._added.get(width, own)):
            yield

    @contextmanager
    def _using(self, backend: AttentionBackend, graphs: Graphs) -> Iterator[None]:
        runner = self._runner
        own = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = backend, graphs
        try:
            yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = own


def _for_plain_decoding(graphs: type) -> type:
    """A verify of one token would miss the attention kernels that are tuned for decoding."""

    class PlainGraphs(graphs):
        def capture(self) -> None:
            self.capture_forward_mode = ForwardMode.DECODE
            self.capture_hidden_mode = CaptureHiddenMode.FULL
            super().capture()

        def get_spec_info(self, _num_tokens: int) -> None:
            return None

    return PlainGraphs
