"""The target's attention and graphs at each width. SGLang makes the widest, and we the others."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    _build_full_attention_backend_from_str,
)
from sglang.srt.runtime_context import get_spec

from sglang_lilicorr.host.attention.block_forward import Graphs
from sglang_lilicorr.host.compat.installed import pools

_Lora = list[tuple[object, str, object]]
"""The owner, name and value of each field that LoRA's kernels read inside a decode graph."""


class Widths:
    """SGLang's backends and LoRA metadata are built for one width. Ours share large buffers."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._added: dict[int, tuple[AttentionBackend, Graphs, _Lora]] = {}

    def add(self, width: int, backend_name: str, widest: Graphs, is_decode: bool) -> None:
        """`widest` is SGLang's own graph runner, unless graphs are off."""
        runner, graphs = self._runner, self._runner.decode_cuda_graph_runner
        lora = self._lora()
        with get_spec().override(speculative_num_draft_tokens=width):
            attention = _build_full_attention_backend_from_str(
                model_runner=runner, backend_str=backend_name, init_new_workspace=False
            )
            backend = attention_registry.attn_backend_wrapper(runner, attention)
            if is_decode and backend_name == "triton" and (runner.sliding_window_size or 0) > 0:
                # Its decode counts a token's own key in the window, and so sees one too few.
                pools.widen_window(attention)
            pools.translator_of(runner).bind_and_verify_backends([backend])
            for name in ("prefill_attention_backend_str", "decode_attention_backend_str"):
                setattr(backend, name, backend_name)
            if widest is not None:
                kind = _for_plain_decoding(type(widest)) if is_decode else type(widest)
                if runner.lora_manager is not None:  # It would free what wider graphs read.
                    runner.lora_manager.lora_backend._moe_cg_buffer_max_bs = None
                with self._using(backend, None, lora):
                    graphs, lora = kind(runner), self._lora()
        self._added[width] = backend, graphs, lora

    @contextmanager
    def at(self, width: int) -> Iterator[None]:
        with self._using(*self._added[width]) if width in self._added else nullcontext():
            yield

    def _lora(self) -> _Lora:
        manager = self._runner.lora_manager
        owners = () if manager is None else (manager, manager.lora_backend)
        return [
            (owner, name, value)
            for owner in owners
            for name, value in vars(owner).items()
            if "cuda_graph" in name and "prefill" not in name
        ]

    @contextmanager
    def _using(self, backend: AttentionBackend, graphs: Graphs, lora: _Lora) -> Iterator[None]:
        own = self._runner.attn_backend, self._runner.decode_cuda_graph_runner, self._lora()
        self._use(backend, graphs, lora)
        try:
            yield
        finally:
            self._use(*own)

    def _use(self, backend: AttentionBackend, graphs: Graphs, lora: _Lora) -> None:
        self._runner.attn_backend, self._runner.decode_cuda_graph_runner = backend, graphs
        for field in lora:
            setattr(*field)


def _for_plain_decoding(graphs: type) -> type:
    """A verify of one token would miss the attention kernels that are tuned for decoding."""

    class PlainGraphs(graphs):
        def capture(self) -> None:
            self.capture_forward_mode = ForwardMode.DECODE
            self.capture_hidden_mode = CaptureHiddenMode.FULL
            super().capture()

        def get_spec_info(self, *_args: object, **_kwargs: object) -> None:
            return None

    return PlainGraphs
