"""This module lets the ranks of a parallel server exchange the decisions that they must share."""

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

_NUMBER_LIMIT = 2**16
"""`agree` packs a number below this and its votes into one integer, so one reduction finds both."""


class Ranks:
    """This implements `interfaces.Ranks` on SGLang's process groups.

    The ranks of one *group* share a batch. Under DP attention there are several groups, and all
    ranks take part in each forward.
    """

    def __init__(self) -> None:
        self._group = get_dp_tp_group()
        self._all = get_parallel().tp_group
        self.is_leader: bool = self._group.rank_in_group == 0

    def tp_broadcast(self, values: Tensor) -> Tensor:
        if self._group.world_size > 1:
            values = values.contiguous()
            self._group.broadcast(values, src=0)
        return values

    def gather(self, text: str | None) -> list[str | None]:
        """Collect a text from each rank of this group."""
        texts = [text] * self._group.world_size
        if len(texts) > 1:
            torch.distributed.all_gather_object(texts, text, self._group.cpu_group)
        return texts

    def from_the_first(self, number: int) -> int:
        """Return the number that the first of all ranks has passed, in whichever group."""
        return self.agree(number, votes=int(self._all.rank_in_group == 0))

    def agree(self, number: int, votes: int) -> int:
        if self._all.world_size == 1:
            return number
        ballot = torch.tensor([votes * _NUMBER_LIMIT + number], device="cpu")
        torch.distributed.all_reduce(ballot, torch.distributed.ReduceOp.MAX, self._all.cpu_group)
        return int(ballot) % _NUMBER_LIMIT
