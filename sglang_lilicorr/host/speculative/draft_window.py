"""The drafter's own table of slots, which holds only each request's latest tokens."""

import copy

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_lilicorr.host.compat.ring import Ring
from sglang_lilicorr.interfaces import VerifySlots


class DraftWindow:
    """It starts with a page, so it holds up to a page more than `size`."""

    def __init__(
        self, size: int, page_size: int, whole: Tensor, own: Tensor, ring: Ring | None
    ) -> None:
        self._size, self._page_size = min(size, whole.shape[1]), page_size
        self._whole, self._own, self._ring = whole, own, ring
        self._starts = whole.new_zeros(len(whole), dtype=torch.long)

    def narrow(self, slots: VerifySlots) -> VerifySlots:
        """Fill the requests' rows, and return their lengths in it."""
        rows, most = slots.rows, self._size + self._page_size - 1
        floors = 0 if self._ring is None else self._ring.min_pos[rows]
        pages = (slots.lengths - floors - self._size).clamp(min=0) // self._page_size
        starts = self._starts[rows] = floors + pages * self._page_size
        host_lengths = slots.host_lengths.clamp(max=most)
        count = min(int(host_lengths.max()) + slots.width, self._own.shape[1])
        columns, by_row = (
            starts.unsqueeze(1) + torch.arange(count, device=rows.device),
            rows[:, None],
        )
        if self._ring is None:
            ids = self._whole[by_row, columns.clamp_(max=self._whole.shape[1] - 1)]
        else:
            ids = self._ring.locs(by_row, columns).to(self._own.dtype)
            slots = slots._replace(ids=self._ring.locs(by_row, slots.positions))
        self._own[rows, :count] = ids
        return slots._replace(lengths=slots.lengths - starts, host_lengths=host_lengths)

    def widened(self, batch: ForwardBatch) -> ForwardBatch:
        """With the true lengths and the target's slots, for lookup and the noise."""
        whole, rows = copy.copy(batch), batch.req_pool_indices
        whole.seq_lens = batch.seq_lens + self._starts[rows]
        if self._ring is not None:
            own = batch.out_cache_loc.view(len(rows), -1)
            columns = whole.seq_lens.unsqueeze(1) + torch.arange(own.shape[1], device=rows.device)
            ids = self._whole[rows.unsqueeze(1), columns.clamp_(max=self._whole.shape[1] - 1)]
            whole.out_cache_loc = (ids * (own != 0)).flatten()  # A graph's padding stays so.
        return whole
