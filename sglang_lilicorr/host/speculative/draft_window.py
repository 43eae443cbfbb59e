"""Limits the drafter's attention to each request's latest tokens, with a separate slot table."""

import copy

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_lilicorr.host.compat.ring import Ring
from sglang_lilicorr.interfaces import VerifySlots


class DraftWindow:
    """Fills the drafter's slot table with each request's window, before each draft.

    A window must start at a page boundary, so it may be up to a page longer than `size`.
    """

    def __init__(
        self,
        size: int,
        page_size: int,
        target_table: Tensor,
        draft_table: Tensor,
        ring: Ring | None,
    ) -> None:
        self._size = min(size, target_table.shape[1])
        self._page_size = page_size
        self._target_table = target_table
        self._draft_table = draft_table
        self._ring = ring
        self._starts = target_table.new_zeros(len(target_table), dtype=torch.long)

    def narrow(self, slots: VerifySlots) -> VerifySlots:
        """Fill the requests' rows, and return `slots` with lengths that count from the window."""
        rows = slots.rows
        # A ring has no KV for a request's cached prefix, so the window cannot start inside that.
        earliest = 0 if self._ring is None else self._ring.min_pos[rows]
        skipped_pages = (slots.lengths - earliest - self._size).clamp(min=0) // self._page_size
        starts = earliest + skipped_pages * self._page_size
        self._starts[rows] = starts
        host_lengths = slots.host_lengths.clamp(max=self._size + self._page_size - 1)
        count = min(int(host_lengths.max()) + slots.width, self._draft_table.shape[1])
        positions = starts.unsqueeze(1) + torch.arange(count, device=rows.device)
        row_index = rows[:, None]
        if self._ring is None:
            ids = self._target_slots(row_index, positions)
        else:
            ids = self._ring.locs(row_index, positions).to(self._draft_table.dtype)
            slots = slots._replace(ids=self._ring.locs(row_index, slots.positions))
        self._draft_table[rows, :count] = ids
        return slots._replace(lengths=slots.lengths - starts, host_lengths=host_lengths)

    def widened(self, batch: ForwardBatch) -> ForwardBatch:
        """Undo `narrow` in a copy of a draft forward's batch.

        Lookup and the sampling noise need the true lengths, and the target's slots.
        """
        rows = batch.req_pool_indices
        wide = copy.copy(batch)
        wide.seq_lens = batch.seq_lens + self._starts[rows]
        if self._ring is not None:
            ring_slots = batch.out_cache_loc.view(len(rows), -1)
            offsets = torch.arange(ring_slots.shape[1], device=rows.device)
            ids = self._target_slots(rows.unsqueeze(1), wide.seq_lens.unsqueeze(1) + offsets)
            # The rows that pad a graph have slot 0, and must keep it.
            wide.out_cache_loc = (ids * (ring_slots != 0)).flatten()
        return wide

    def _target_slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Read the target's table. This clamps `positions` to its width, in place."""
        return self._target_table[rows, positions.clamp_(max=self._target_table.shape[1] - 1)]
