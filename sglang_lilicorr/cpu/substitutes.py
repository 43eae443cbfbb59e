"""Puts our kernels in place of torch's functions while a graph is recorded.

This reaches code that calls torch directly instead of one of SGLang's layers: a drafter's head, and
stock DFLASH's use of the LM head. With few rows, torch's product is several times slower than ours.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_lilicorr.cpu import layers
from sglang_lilicorr.kernels.linear import linear
from sglang_lilicorr.kernels.native import runs_natively


class Substitutes(TorchFunctionMode):
    """A torch function mode that redirects linear layers, products and RMS norms to our kernels."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        match func, args, kwargs or {}:
            case F.linear, [Tensor() as x, Tensor(ndim=2) as weight, *rest], _ if not kwargs:
                return linear(x, weight, *rest)  # type: ignore[arg-type]
            case torch.matmul, [Tensor() as x, Tensor(ndim=2) as other], _ if not kwargs:
                if other.T.is_contiguous():
                    return linear(x, other.T)
            case F.rms_norm, [Tensor() as x, [_]], {"weight": Tensor() as w, "eps": float() as eps}:
                if runs_natively(x, w):
                    return layers.rms_norm(x, w, eps)
        return func(*args, **(kwargs or {}))
