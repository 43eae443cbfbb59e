"""Host values to the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(
    values: Sequence[object],
    device: torch.device | str,
    dtype: torch.dtype = torch.long,
) -> Tensor:
    """Without waiting: a copy from memory that is not pinned would wait for the device."""
    pinned = torch.device(device).type == "cuda"
    return torch.tensor(values, dtype=dtype, pin_memory=pinned).to(device, non_blocking=True)
