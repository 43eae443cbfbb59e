"""The product of a linear layer, on the weights where they are."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.hardware import has_fast_bfloat16

_QUAD = 4
"""The product reads so many inputs at a time."""
_ROWS_BOUND_BY_MEMORY = 16
"""With more rows, arithmetic limits a product, and a CPU's bfloat16 instructions are faster."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the product that suits the device and the number of rows."""
    outputs, inputs = weight.shape
    is_usual = x.shape[-1] == inputs > 0 and (bias is None or bias.shape == (outputs,))
    if not is_usual or inputs % _QUAD or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    rows = x.numel() // inputs
    suits_onednn = rows > _ROWS_BOUND_BY_MEMORY and x.dtype == torch.bfloat16
    if (suits_onednn and has_fast_bfloat16()) or not native.runs_natively(x, weight, bias):
        return F.linear(x, weight, bias)
    result = native.output((*x.shape[:-1], outputs), x.dtype)
    flat = x if x.ndim == 2 else x.reshape(rows, inputs)
    sizes = rows, inputs, outputs, flat.stride(0)
    native.launch("linear", x.dtype, result, flat, weight, bias, *sizes)
    return result
