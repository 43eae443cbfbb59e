"""What counts as one launch, and whether a Triton kernel or its torch twin makes it."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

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
    return tensor.is_cuda or os.getenv("TRITON_INTERPRET") == "1"


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Observe `function` as one step. As a GPU kernel may, it can loop over its inputs' values."""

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
    """Sees each operator and each `kernel` after it has run."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.launched(op, args, kwargs or {}, result)
        return result

    def launched(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError
