"""Computes attention over the paged KV cache on a CPU, for decode, prefill, blocks and trees."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.cpu import attention_torch
from sglang_lilicorr.cpu.sequences import Sequences, Visibility
from sglang_lilicorr.kernels import native


class Layer(NamedTuple):
    """One layer's KV cache and settings."""

    keys: Tensor
    """[slots, KV heads, D], as are the values."""
    values: Tensor
    visibility: Visibility
    scale: float
    cap: float = 0.0
    """If set, scores are softly capped at it."""
    sinks: Tensor | None = None
    """[heads]: the score of a key that takes weight and has no value."""
    slot_map: Tensor | None = None
    """Maps the table's slots to this layer's, if sliding windows have a separate pool."""


class Attention:
    """Computes the attention of one forward. All layers call the same instance."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._plans: dict[tuple[Visibility, bool], list[attention_torch.Group]] = {}

    def __call__(self, queries: Tensor, layer: Layer) -> Tensor:
        """Return one layer's attention [T, heads, D], for `queries` of the same shape."""
        if native.runs_natively(queries, layer.keys, layer.values):
            return self.natively(queries, layer)
        return self.in_torch(queries, layer)

    def natively(self, queries: Tensor, layer: Layer) -> Tensor:
        """Run the C++ kernel. The fields are those of `Attend` in `kernels/cpp/attention.h`."""
        table, spans, mask = self._sequences
        keys = layer.keys
        values = layer.values
        slot_map = layer.slot_map
        tokens, heads, key_size = queries.shape
        if queries.stride(1) != key_size:
            queries = queries.contiguous()
        requests = spans.shape[1]
        nodes = 0 if mask is None else mask.shape[1]
        map_size = 0 if slot_map is None else len(slot_map)
        result = native.output((tokens, heads, values.shape[2]), queries.dtype)
        native.launch(
            "attend",
            queries.dtype,
            *(result, queries, keys, values),
            table.to(torch.int32),
            None if slot_map is None else slot_map.long(),
            *(spans, mask),
            None if layer.sinks is None else layer.sinks.float().contiguous(),
            *(tokens, requests, nodes),
            *(heads, keys.shape[1], key_size, values.shape[2]),
            *(queries.stride(0), *keys.stride()[:2], *values.stride()[:2]),
            *(*table.shape, table.stride(0), map_size, len(keys)),
            *layer.visibility,
            *(float(layer.scale), float(layer.cap)),
        )
        return result

    def in_torch(self, queries: Tensor, layer: Layer) -> Tensor:
        """Run the kernel's torch twin. Layers that see the same slots share one plan."""
        plan_key = layer.visibility, layer.slot_map is None
        if plan_key not in self._plans:
            self._plans[plan_key] = attention_torch.plan(
                self._sequences, layer.visibility, layer.slot_map, queries.dtype
            )
        groups = self._plans[plan_key]
        return attention_torch.attend(
            groups, queries, layer.keys, layer.values, layer.scale, layer.cap, layer.sinks
        )
