"""Moves the accepted nodes' rows into place, in every buffer that has a row for each KV slot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.commit_triton import commit_triton
from sglang_lilicorr.kernels.launch import kernel, on_triton


class SlotBuffers:
    """The buffers that have a row for each KV slot, viewed as 32-bit words.

    That view lets one kernel move the rows of buffers of any types. So each row must be contiguous,
    and a whole number of words long.
    """

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.rows = [buffer.view(len(buffer), -1).view(torch.int32) for buffer in buffers]
        table = [(rows.data_ptr(), rows.stride(0), rows.shape[1]) for rows in self.rows]
        self.table = torch.tensor(table, device=buffers[0].device)
        """[buffers, 3]: each buffer's address, row stride and words per row, for the kernels."""
        self.fewest_rows = min(map(len, buffers))


@kernel
def commit(buffers: SlotBuffers, slots: Tensor, sources: Tensor, lengths: Tensor) -> None:
    """Copy the rows at `sources` [N, Q] to `slots` [N, Q], for each request's first `lengths`.

    Each source must be one of its request's slots at the same or a later index. Rows can then be
    moved in order, in place.
    """
    if on_triton(slots):
        commit_triton(buffers.table, slots, sources, lengths)
    elif native.on_native(buffers.table):
        sizes = len(buffers.rows), buffers.fewest_rows, *slots.shape
        indices = map(native.longs, (slots, sources, lengths))
        native.launch("commit", None, buffers.table, *indices, *sizes)
    else:
        commit_torch(buffers, slots, sources, lengths)


def commit_torch(buffers: SlotBuffers, slots: Tensor, sources: Tensor, lengths: Tensor) -> None:
    depths = torch.arange(slots.shape[1], device=slots.device)
    is_moved = (slots != sources) & (depths < lengths.unsqueeze(1))
    if is_moved.any():
        slots = slots[is_moved]
        sources = sources[is_moved]
        for rows in buffers.rows:
            rows.index_copy_(0, slots, rows.index_select(0, sources))
