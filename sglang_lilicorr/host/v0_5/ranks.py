"""The tensor-parallel group of this scheduler."""

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from torch import Tensor


class Ranks:
    def __init__(self) -> None:
        self._group = get_dp_tp_group()
        self.is_leader: bool = self._group.rank_in_group == 0

    def tp_broadcast(self, values: Tensor) -> Tensor:
        if self._group.world_size > 1:
            values = values.contiguous()
            self._group.broadcast(values, src=0)
        return values

    def tp_broadcast_on_host(self, number: int) -> int:
        group = self._group
        if group.world_size == 1:
            return number
        message = torch.tensor([number], device="cpu")
        torch.distributed.broadcast(message, src=group.first_rank, group=group.cpu_group)
        return int(message)
