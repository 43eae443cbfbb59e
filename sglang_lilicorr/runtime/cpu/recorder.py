"""Graph capture on a CPU: record a function's operators once, and replay them without its Python.

Like a CUDA graph, a recording freezes which tensors, constants and branches the function used. A
replay sees new input only where it was copied into those very tensors.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

P = ParamSpec("P")
R = TypeVar("R")

_aten = torch.ops.aten
_LITERALS = (bool, int, float, str, type(None), torch.dtype)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_HOST_READS = (_aten.item, _aten.is_nonzero)


def needs_the_host(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether a GPU would have to stop and hand this operator's input to the host."""
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op.overloadpacket in _HOST_READS or not tags.isdisjoint(op.tags)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Record `function` as one step. As a GPU kernel may, it can loop over its inputs' values."""

    @functools.wraps(function)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        modes = _get_current_dispatch_mode_stack()
        if not modes:
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs)
        for mode in modes:
            if isinstance(mode, LaunchObserver):
                mode.launched(function, args, kwargs, result)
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


class _AsOnAGpu(TorchFunctionMode):
    """The functions whose operators do not tell whether a GPU would sync."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"{func.__name__}() would sync with the host inside a graph.")
        if func is torch.nn.functional.one_hot:  # It reads back a range check on a CPU only.
            func = kernel(func)
        return func(*args, **(kwargs or {}))


class _Recorder(LaunchObserver):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.frozen: list[Any] = []
        self._nodes: dict[int, fx.Node] = {}
        self._alive: list[Any] = []  # So that no id or address is used twice.
        self._computed_storage: set[int] = set()

    def launched(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        is_operator = isinstance(target, torch._ops.OpOverload)
        if is_operator and needs_the_host(target, args):
            raise RuntimeError(f"{target} would sync with the host inside a graph.")
        if is_operator and target.is_view and self._is_frozen_view(args[0], result):
            return
        node = self.graph.call_function(
            target,
            tuple(map(self.reference, args)),
            {name: self.reference(value) for name, value in kwargs.items()},
        )
        if is_operator and isinstance(result, list | tuple):
            for i, part in enumerate(result):
                self._define(part, self.graph.call_function(operator.getitem, (node, i)))
        elif not isinstance(result, _LITERALS):
            self._define(result, node)

    def _is_frozen_view(self, source: Tensor, result: Any) -> bool:
        """A view of a frozen tensor is itself frozen, and needs no step."""
        address = _address(source)
        is_view = isinstance(result, Tensor) and _address(result) == address
        return is_view and address not in self._computed_storage

    def _define(self, value: Any, node: fx.Node) -> None:
        if id(value) in self._nodes:  # An in-place operator returns its argument.
            return
        self._nodes[id(value)] = node
        self._alive.append(value)
        if isinstance(value, Tensor) and value.numel():
            self._computed_storage.add(_address(value))

    def reference(self, value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return value
        if id(value) not in self._nodes:
            if type(value) in (list, tuple):
                return [self.reference(item) for item in value]
            if isinstance(value, Tensor) and _address(value) in self._computed_storage:
                raise RuntimeError("A tensor inside a graph was made without an operator.")
            with self.graph.inserting_before():
                self._nodes[id(value)] = self.graph.placeholder(f"frozen_{len(self.frozen)}")
            self.frozen.insert(0, value)
        return self._nodes[id(value)]


def _address(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()


def record(function: Callable[[], list[Tensor]]) -> Callable[[], None]:
    """Run `function`. Return a replay that refreshes the tensors which it returned, in place."""
    recorder = _Recorder()
    with torch.compiler.set_stance("force_eager"), _AsOnAGpu(), recorder:
        outputs = function()
    recorder.graph.output(recorder.reference(outputs))
    steps, frozen = fx.GraphModule({}, recorder.graph).forward, recorder.frozen

    def replay() -> None:
        for output, fresh in zip(outputs, steps(*frozen), strict=True):
            output.copy_(fresh)

    return replay
