"""Defines what counts as one launch, and tells when Triton kernels can run.

The CPU's graph recorder and the tests that count launches observe each torch operator. They must
see a kernel as one step too, even where its torch twin runs many operators.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

P = ParamSpec("P")
R = TypeVar("R")


def on_triton(tensor: Tensor) -> bool:
    """True if Triton kernels can run on this tensor: on a GPU, or in Triton's interpreter."""
    return tensor.is_cuda or os.getenv("TRITON_INTERPRET") == "1"


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Make a `LaunchObserver` see a call of `function` as one launch, and nothing inside it.

    Like a GPU kernel, the function may then branch and loop on the values of its inputs, even in a
    recorded graph.
    """

    @functools.wraps(function)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        modes = _get_current_dispatch_mode_stack()
        observers = [mode for mode in modes if isinstance(mode, LaunchObserver)]
        if not observers:
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            result = function(*args, **kwargs)
            for observer in observers:
                observer.launched(function, args, kwargs, result)
        return result

    return launch


class LaunchObserver(TorchDispatchMode):
    """A dispatch mode that is told of each torch operator and each `kernel` after it has run."""

    def __torch_dispatch__(
        self,
        op: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        self.launched(op, args, kwargs or {}, result)
        return result

    def launched(
        self,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
    ) -> None:
        """Take note of one launch. `target` is the operator, or the undecorated kernel."""
        raise NotImplementedError
