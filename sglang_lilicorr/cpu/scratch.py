"""Plans the memory of the C++ kernels' results inside a graph.

As in a CUDA graph's pool, each result has a fixed address, and a later result reuses the memory of
one that is no longer read. Graphs never run at the same time, so all share one arena.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 64
_arena = torch.empty(0, dtype=torch.uint8)


@dataclass
class _Buffer:
    """One result's size in bytes, the steps at which it is live, and its offset in the arena."""

    size: int
    first_step: int
    last_step: int
    offset: int = 0


class Scratch:
    """Tracks one graph's results, by the address that each had while the graph was recorded."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._arena = _arena

    def __contains__(self, tensor: Tensor) -> bool:
        return address_of(tensor) in self._buffers

    def add(self, tensor: Tensor, step: int) -> None:
        """Register a result that was allocated at this step of the recording."""
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._buffers[address_of(tensor)] = _Buffer(size, step, step)

    def note_use(self, tensor: Tensor, step: int) -> None:
        """Keep a result live until this step. Any other tensor is ignored."""
        if buffer := self._buffers.get(address_of(tensor)):
            buffer.last_step = step

    def lay_out(self) -> None:
        """Give every result its offset in the arena. Call it once all uses are known."""
        global _arena
        end = 0
        # For each size, this lists the latest buffer at each offset that was given out.
        latest_by_size: defaultdict[int, list[_Buffer]] = defaultdict(list)
        for buffer in self._buffers.values():
            latest = latest_by_size[buffer.size]
            finished = (i for i, old in enumerate(latest) if old.last_step < buffer.first_step)
            reusable = next(finished, None)
            if reusable is None:
                buffer.offset = end
                end += buffer.size
            else:
                buffer.offset = latest.pop(reusable).offset
            latest.append(buffer)
        if end > len(_arena):
            # Earlier graphs keep the smaller arena. The new one must be writable in any mode.
            with torch.inference_mode(False):
                _arena = torch.empty(end, dtype=torch.uint8)
        self._arena = _arena

    def moved(self, value: object) -> object:
        """Return a result, or a view of one, at its place in the arena. Leave others alone."""
        if not isinstance(value, Tensor) or not (buffer := self._buffers.get(address_of(value))):
            return value
        memory = self._arena[buffer.offset : buffer.offset + buffer.size].view(value.dtype)
        offset = memory.storage_offset() + value.storage_offset()
        return memory.as_strided(value.shape, value.stride(), offset)


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()
