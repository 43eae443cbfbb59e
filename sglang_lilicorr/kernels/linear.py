"""Computes a linear layer's product on a CPU, without keeping a repacked copy of its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.hardware import has_fast_bfloat16

_QUAD = 4
"""The C++ kernel reads this many inputs at a time, so their number must be a multiple of it."""
_ROWS_BOUND_BY_MEMORY = 16
"""With more rows, arithmetic limits a product, and a CPU's bfloat16 instructions are faster."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, from our C++ kernel where it applies and is faster."""
    outputs, inputs = weight.shape
    has_valid_shapes = x.shape[-1] == inputs > 0 and (bias is None or bias.shape == (outputs,))
    if not has_valid_shapes or inputs % _QUAD or not weight.is_contiguous():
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
