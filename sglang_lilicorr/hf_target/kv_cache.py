"""The target's cache during batched generation, without a copy of it at every step."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


class PreallocatedLayer(DynamicLayer):
    """A full-attention layer that appends in place where `DynamicLayer` concatenates."""

    def __init__(self, filled: Any, rows: int, capacity: int) -> None:
        super().__init__()
        self.lazy_initialization(filled.keys, filled.values)
        self._rows, self._length = rows, 0
        self._buffers = [
            part.new_empty(rows, part.shape[1], capacity, part.shape[3])
            for part in (filled.keys, filled.values)
        ]
        self.update(filled.keys, filled.values)  # One shared row broadcasts to all.

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start, self._length = self._length, self._length + key_states.shape[2]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: self._rows, :, start : self._length] = new
        return self._expose()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Keep the given rows, copying only those that change place."""
        self._rows = len(beam_idx)
        moved = (beam_idx != torch.arange(self._rows, device=beam_idx.device)).nonzero()[:, 0]
        for buffer in self._buffers:
            buffer[moved, :, : self._length] = buffer[beam_idx[moved], :, : self._length]
        self._expose()

    def _expose(self) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (buffer[: self._rows, :, : self._length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values


def is_plain(cache: Any) -> bool:
    """Whether every layer is ordinary full attention: no window, no recurrent state."""
    layers = getattr(cache, "layers", None)
    return bool(layers) and all(
        type(layer) is DynamicLayer and layer.is_initialized for layer in layers or ()
    )


def preallocate(cache: Any, rows: int, capacity: int) -> None:
    """Give a plain cache room for `rows` sequences of `capacity` tokens."""
    for index, layer in enumerate(cache.layers):
        cache.layers[index] = PreallocatedLayer(layer, rows, capacity)
