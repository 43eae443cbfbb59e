"""Fixed-width forwards: the one call site, and the KV slots that a step works in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.runtime_context import max_speculative_num_draft_tokens
from torch import Tensor

Tail = Callable[[Any, Any], None]
"""Takes a forward's logits output and its batch."""


class BlockForward:
    """Runs a model on a few tokens a request, in a captured graph wherever one fits.

    `tail` follows every forward: inside the graphs captured from now on, or else eagerly.
    """

    def __init__(self, runner: Any, tail: Tail | None = None) -> None:
        self.runner = runner
        self.counts = {"replayed": 0, "eager": 0}
        self._tail = tail
        if tail is not None:
            runner.capture_tail_hooks.append(lambda _graphs, out, batch, _tokens: tail(out, batch))

    def __call__(self, forward_batch: Any) -> Any:
        output = self.runner.forward(forward_batch)
        self.counts["replayed" if output.can_run_graph else "eager"] += 1
        if self._tail is not None and not output.can_run_graph:
            self._tail(output.logits_output, forward_batch)
        return output

    @property
    def graphs(self) -> Any:
        """SGLang's graph runner, or None where graphs are off."""
        graphs = self.runner.decode_cuda_graph_runner
        return None if graphs is self.runner.eager_runner else graphs

    def check_capture(self, width: int) -> None:
        """At any other width, SGLang would silently run every forward eagerly."""
        if self.graphs is not None and self.graphs.captured_req_width != width:
            raise RuntimeError(
                f"SGLang captured {self.graphs.captured_req_width} tokens a request, "
                f"but our forwards have {width}."
            )


@dataclass(frozen=True)
class Window:
    """The reserved KV slots that follow each request's committed tokens.

    They are read before any forward: under overlap scheduling, a finished request's row may belong
    to another request as soon as the verify forward is under way.
    """

    rows: Tensor
    """[N]: `req_pool_indices`"""
    lengths: Tensor
    """[N]: committed tokens"""
    positions: Tensor
    """[N, W]: length, length + 1, ..."""
    slots: Tensor
    """[N, W]"""
    host_bounds: Tensor
    """[N], on the host: `lengths`, or more by at most one step's tokens."""

    @classmethod
    def of(cls, batch: Any, width: int) -> "Window":
        rows, lengths, bounds = batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu
        positions = lengths.unsqueeze(1) + torch.arange(width, device=lengths.device)
        slots = batch.req_to_token_pool.req_to_token[rows.unsqueeze(1), positions].long()
        if bounds is None:  # Under overlap scheduling, the step before may still be running.
            step = max_speculative_num_draft_tokens()
            bounds = torch.tensor([req.kv.kv_committed_len + step for req in batch.reqs])
        return cls(rows, lengths, positions, slots, bounds)

    @property
    def width(self) -> int:
        return self.slots.shape[1]

    def host_lengths(self, extra: int) -> Tensor:
        return self.host_bounds + extra if extra else self.host_bounds

    def plan(self, runner: Any) -> Any:
        """SGLang's plan for a forward that writes these slots."""
        return runner.kv_index_translator.plan(
            req_pool_indices=self.rows,
            seq_lens=self.lengths,
            seq_lens_cpu=self.host_lengths(0),
            write_virtual=self.slots.flatten(),
            read_extent=self.width,
        )
