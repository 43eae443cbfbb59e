"""The drafter's own table of slots, which holds only each request's latest tokens."""

import copy

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_lilicorr.host.api import VerifySlots


class DraftWindow:
    """It starts with a page, so it holds up to a page more than `size`."""

    def __init__(self, size: int, page_size: int, whole: Tensor, own: Tensor) -> None:
        self._size, self._page_size = min(size, whole.shape[1]), page_size
        self._whole, self._own = whole, own
        self._starts = whole.new_zeros(len(whole), dtype=torch.long)

    def narrow(self, slots: VerifySlots) -> VerifySlots:
        """Fill the requests' rows, and return their lengths in it."""
        rows, most = slots.rows, self._size + self._page_size - 1
        starts = (slots.lengths - self._size).clamp(min=0) // self._page_size * self._page_size
        self._starts[rows] = starts
        host_lengths = slots.host_lengths.clamp(max=most)
        count = min(int(host_lengths.max()) + slots.width, self._own.shape[1])
        columns = starts.unsqueeze(1) + torch.arange(count, device=rows.device)
        columns = columns.clamp_(max=self._whole.shape[1] - 1)
        self._own[rows, :count] = self._whole[rows.unsqueeze(1), columns]
        return slots._replace(lengths=slots.lengths - starts, host_lengths=host_lengths)

    def widened(self, batch: ForwardBatch) -> ForwardBatch:
        """With the true lengths, for lookup and the noise."""
        whole = copy.copy(batch)
        whole.seq_lens = batch.seq_lens + self._starts[batch.req_pool_indices]
        return whole
