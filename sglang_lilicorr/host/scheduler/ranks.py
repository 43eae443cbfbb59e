"""The ranks that share this scheduler's batch, and all that share its forwards."""

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

_NUMBERS = 2**16


class Ranks:
    def __init__(self) -> None:
        self._group, self._all = get_dp_tp_group(), get_parallel().tp_group
        self.is_leader: bool = self._group.rank_in_group == 0

    def tp_broadcast(self, values: Tensor) -> Tensor:
        if self._group.world_size > 1:
            values = values.contiguous()
            self._group.broadcast(values, src=0)
        return values

    def gather(self, note: str | None) -> list[str | None]:
        """Of each rank that shares this batch."""
        notes = [note] * self._group.world_size
        if len(notes) > 1:
            torch.distributed.all_gather_object(notes, note, self._group.cpu_group)
        return notes

    def from_the_first(self, number: int) -> int:
        """Of all ranks, in any DP group."""
        return self.agree(number, votes=int(self._all.rank_in_group == 0))

    def agree(self, number: int, votes: int) -> int:
        if self._all.world_size == 1:
            return number
        ballot = torch.tensor([votes * _NUMBERS + number], device="cpu")
        torch.distributed.all_reduce(ballot, torch.distributed.ReduceOp.MAX, self._all.cpu_group)
        return int(ballot) % _NUMBERS
