"""The memory that we take beyond stock's, after the KV pool is sized. The pool leaves it free."""

from collections.abc import Sequence
from typing import NamedTuple

from sglang_lilicorr.speculative.recorder import ROWS_AT_ONCE
from sglang_lilicorr.speculative.sampling.chunks import CHUNK_ROWS
from sglang_lilicorr.speculative.state import BACKLOG

MIB = 1 << 20
_GRAPH_BYTES = 2 * MIB
"""The driver's own, for a graph. SGLang allows as much for each request of its largest."""
_BACKEND_BYTES = 48 * MIB
"""A width's own workspaces. FlashInfer's are the largest."""
_CHUNK_COPIES = 4


class Demand(NamedTuple):
    """What sizes our buffers, on one rank."""

    widths: Sequence[int]
    block: int
    """Stock's one width."""
    requests: int
    graph_sizes: Sequence[int]
    context: int
    vocab: int
    hidden: int
    aux_layers: int
    heads: int
    head_dim: int
    backend: str
    is_tree: bool
    traced: int
    """The bytes that a verify keeps of recurrent layers."""
    recorded_prefill: int = 0
    """The most tokens of a prefill, if the server records."""

    def extra_bytes(self) -> int:
        widest, captured = max(self.widths), max(self.graph_sizes, default=0)
        # In 16 bits inside the graph, and in 32 outside it.
        logits = 6 * self.vocab * max(0, widest - self.block) * self.requests
        sampling = (
            4 * self.vocab * _CHUNK_COPIES * min(max(CHUNK_ROWS, widest), widest * self.requests)
        )
        tokens = captured * max(0, sum(self.widths) - self.block)
        inputs = 2 * self.hidden * (tokens * (1 + self.aux_layers) + (self.requests + 1) * widest)
        others = (len(self.widths) - 1) * (_BACKEND_BYTES + len(self.graph_sizes) * _GRAPH_BYTES)
        if self.backend == "triton":  # Its mask spans the context, and it keeps eight splits.
            others += (self.requests + 1) * widest * self.context
            others += 4 * 8 * tokens * self.heads * (self.head_dim + 1)
        if not self.is_tree:  # SGLang's own backends keep these for each token of a graph.
            others += 9 * tokens * self.context if self.backend == "triton" else 0
            others += 4 * tokens * self.context if self.backend == "dsa" else 0
        if self.recorded_prefill:  # The nodes' buffer, and rows on their way to 8 bits.
            rows = 12 * max(ROWS_AT_ONCE, (self.requests + 1) * widest) + 3 * self.recorded_prefill
            others += rows * self.hidden * self.aux_layers
        backlog = 2 * 2 * self.hidden * self.aux_layers * (BACKLOG + self.requests)
        return logits + sampling + inputs + others + backlog * (1 in self.widths) + self.traced
