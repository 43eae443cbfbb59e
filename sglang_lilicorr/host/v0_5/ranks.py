"""Tensor-parallel ranks take rank 0's decisions, so that no tie or clock can part them."""

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from torch import Tensor


def is_leader() -> bool:
    return get_dp_tp_group().rank_in_group == 0


def agree(values: Tensor) -> Tensor:
    group = get_dp_tp_group()
    if group.world_size > 1:
        values = values.contiguous()
        group.broadcast(values, src=0)
    return values


def agree_on_host(number: int) -> int:
    group = get_dp_tp_group()
    if group.world_size == 1:
        return number
    message = torch.tensor([number], device="cpu")
    torch.distributed.broadcast(message, src=group.first_rank, group=group.cpu_group)
    return int(message)
