"""Shares work and figures among the processes that torchrun has started, if it has."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

T = TypeVar("T")


def share_of(items: Sequence[T]) -> Sequence[T]:
    """Return this process's share of the items."""
    group = PartialState()
    return items[group.process_index :: group.num_processes]


def sum_over_processes(*values: float) -> list[float]:
    """Add up each value over all processes."""
    group = PartialState()
    total = torch.tensor(values, dtype=torch.float32, device=group.device)
    if group.num_processes > 1:
        dist.all_reduce(total)
    return total.tolist()
