"""Preallocates the target's KV cache, which transformers would copy at every step."""

from __future__ import annotations

import torch
from transformers.cache_utils import Cache, DynamicLayer


class PreallocatedLayer(DynamicLayer):
    """Caches a full-attention layer by appending in place, where `DynamicLayer` concatenates."""

    def __init__(self, example: DynamicLayer, rows: int, length: int, capacity: int) -> None:
        """Start with `length` zeros in each row, and with heads like those of `example`."""
        super().__init__()
        self.lazy_initialization(example.keys, example.values)
        self._rows = rows
        self._length = length
        self._buffers = [
            part.new_zeros(rows, part.shape[1], capacity, part.shape[3])
            for part in (example.keys, example.values)
        ]
        self._update_views()

    def copy_row(self, row: int, source: DynamicLayer, source_row: int, tokens: int) -> None:
        """Copy the first `tokens` of a row of `source`, so that they end where all rows end."""
        for buffer, part in zip(self._buffers, (source.keys, source.values), strict=True):
            buffer[row, :, self._length - tokens : self._length] = part[source_row, :, :tokens]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self._length
        self._length += key_states.shape[2]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: self._rows, :, start : self._length] = new
        return self._update_views()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Keep the given rows, copying only those that change place."""
        self._rows = len(beam_idx)
        moved = (beam_idx != torch.arange(self._rows, device=beam_idx.device)).nonzero()[:, 0]
        for buffer in self._buffers:
            buffer[moved, :, : self._length] = buffer[beam_idx[moved], :, : self._length]
        self._update_views()

    def _update_views(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Point `keys` and `values`, which transformers reads, at the buffers' filled parts."""
        keys, values = (buffer[: self._rows, :, : self._length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


def is_full_attention(cache: Cache | None) -> bool:
    """Return whether every layer is ordinary full attention, with no window or recurrent state."""
    layers = getattr(cache, "layers", None)
    if not layers:
        return False
    return all(type(layer) is DynamicLayer and layer.is_initialized for layer in layers)
