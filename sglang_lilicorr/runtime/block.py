"""Fixed-width forwards: the one call site, and the KV slots that a step works in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class BlockForward:
    """Runs a model on `width` tokens a request, in its captured graph wherever one fits."""

    def __init__(self, runner: Any, width: int) -> None:
        self.runner = runner
        self.width = width
        self.counts = {"replayed": 0, "eager": 0}

    def __call__(self, forward_batch: Any) -> Any:
        output = self.runner.forward(forward_batch)
        self.counts["replayed" if output.can_run_graph else "eager"] += 1
        return output

    @property
    def graphs(self) -> Any:
        """SGLang's graph runner, or None where graphs are off."""
        graphs = self.runner.decode_cuda_graph_runner
        return None if graphs is self.runner.eager_runner else graphs

    def check_capture(self) -> None:
        """At any other width, SGLang would silently run every forward eagerly."""
        if self.graphs is not None and self.graphs.captured_req_width != self.width:
            raise RuntimeError(
                f"SGLang captured {self.graphs.captured_req_width} tokens a request, "
                f"but our forwards have {self.width}."
            )


@dataclass(frozen=True)
class Window:
    """The reserved KV slots that follow each request's committed tokens.

    They are read once, before any forward: under overlap scheduling, a finished request's row may
    belong to another request as soon as the verify forward is under way.
    """

    rows: Tensor
    """[N]: `req_pool_indices`"""
    lengths: Tensor
    """[N]: committed tokens"""
    positions: Tensor
    """[N, Q]: length, length + 1, ..."""
    slots: Tensor
    """[N, Q]"""
    exact_host_lengths: Tensor | None
    reserved_host_lengths: Tensor

    @classmethod
    def of(cls, batch: Any, width: int) -> "Window":
        rows, lengths = batch.req_pool_indices, batch.seq_lens
        positions = lengths.unsqueeze(1) + torch.arange(width, device=lengths.device)
        slots = batch.req_to_token_pool.req_to_token[rows.unsqueeze(1), positions].long()
        return cls(
            rows, lengths, positions, slots, batch.seq_lens_cpu, batch.spec_info.nxt_kv_lens_cpu
        )

    def host_lengths(self, extra: int) -> Tensor:
        """`lengths + extra` on the host; an upper bound for backends that need no more."""
        if self.exact_host_lengths is None:
            return self.reserved_host_lengths
        return self.exact_host_lengths + extra

    def moves(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Where the KV of the paths `nodes` [N, D] belongs, and where it is. The seeds' stays.

        SGLang's kernel ignores strides, and a single column would flatten to a strided view.
        """
        to, source = self.slots[:, 1 : nodes.shape[1]], self.slots.gather(1, nodes[:, 1:])
        return to.contiguous().flatten(), source.flatten()

    def plan(self, runner: Any, width: int) -> Any:
        """SGLang's plan for a forward that writes the first `width` slots."""
        return runner.kv_index_translator.plan(
            req_pool_indices=self.rows,
            seq_lens=self.lengths,
            seq_lens_cpu=self.host_lengths(0),
            write_virtual=self.slots[:, :width].flatten(),
            read_extent=width,
        )
