"""A model's graphs at each width. SGLang captures the widest, and we capture the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_spec


class CapturedWidths:
    """A graph is bound to its attention backend's buffers, so each width has its own backend."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._captured: dict[int, tuple[Any, Any]] = {}

    def capture(self, width: int, widest: Any, tokens: int) -> None:
        """`widest` is SGLang's own graph runner. A forward has `tokens` a request."""
        graphs = type(widest) if width > 1 else _for_plain_decoding(type(widest))
        with get_spec().override(speculative_num_draft_tokens=tokens):
            backend = self._runner._get_attention_backend()
            self._runner.kv_index_translator.bind_and_verify_backends([backend])
            for name in ("prefill_attention_backend_str", "decode_attention_backend_str"):
                setattr(backend, name, getattr(self._runner, name))
            with self._using(backend, None):
                self._captured[width] = backend, graphs(self._runner)

    @contextmanager
    def at(self, width: int) -> Iterator[None]:
        own = self._runner.attn_backend, self._runner.decode_cuda_graph_runner
        with self._using(*self._captured.get(width, own)):
            yield

    @contextmanager
    def _using(self, backend: Any, graphs: Any) -> Iterator[None]:
        runner = self._runner
        own = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = backend, graphs
        try:
            yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = own


def _for_plain_decoding(graphs: Any) -> type:
    """A verify of one token would miss the attention kernels that are tuned for decoding."""

    class PlainGraphs(graphs):
        def capture(self) -> None:
            self.capture_forward_mode = ForwardMode.DECODE
            self.capture_hidden_mode = CaptureHiddenMode.FULL
            super().capture()

        def get_spec_info(self, _num_tokens: int) -> None:
            return None

    return PlainGraphs
