"""Graph capture on a CPU: record a function's operators once, and replay them without its Python.

Like a CUDA graph, a recording freezes which tensors, constants and branches the function used. A
replay sees new input only where it was copied into those very tensors. Our C++ kernels that
follow one another replay as one call.
"""

import inspect
import operator
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from sglang_lilicorr.cpu.scratch import Scratch, address_of
from sglang_lilicorr.cpu.substitutes import Substitutes
from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.launch import LaunchObserver, kernel

_aten = torch.ops.aten
_LITERALS = (bool, int, float, str, type(None), torch.dtype)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_HOST_READS = (_aten.item, _aten.is_nonzero)
_OUTPUT, _LAUNCH = inspect.unwrap(native.output), inspect.unwrap(native.launch)


def needs_the_host(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether a GPU would have to stop and hand this operator's input to the host."""
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op.overloadpacket in _HOST_READS or not tags.isdisjoint(op.tags)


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
        self.frozen: dict[fx.Node, Any] = {}
        self.scratch = Scratch()
        self._step = 0
        self._nodes: dict[int, fx.Node] = {}
        self._alive: list[Any] = []  # So that no id or address is used twice.
        self._computed_storage: set[int] = set()

    def launched(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._step += 1
        if target is _OUTPUT:
            self.scratch.add(result, self._step)
            self._alive.append(result)
            return
        is_operator = isinstance(target, torch._ops.OpOverload)
        if is_operator and needs_the_host(target, args):
            raise RuntimeError(f"{target} would sync with the host inside a graph.")
        if is_operator and torch.Tag.inplace_view in target.tags and args[0] in self.scratch:
            raise RuntimeError(f"{target} would reshape a kernel's result again in each replay.")
        if is_operator and target.is_view and self._is_frozen_view(args[0], result):
            return
        node = self.graph.call_function(
            target,
            tuple(map(self.reference, args)),
            {name: self.reference(value) for name, value in kwargs.items()},
        )
        if isinstance(result, tuple) or (is_operator and isinstance(result, list)):
            for i, part in enumerate(result):
                self._define(part, self.graph.call_function(operator.getitem, (node, i)))
        elif not isinstance(result, _LITERALS):
            self._define(result, node)

    def _is_frozen_view(self, source: Tensor, result: Any) -> bool:
        """A view of a frozen tensor is itself frozen, and needs no step."""
        address = address_of(source)
        parts = result if isinstance(result, list | tuple) else [result]
        is_view = all(isinstance(part, Tensor) and address_of(part) == address for part in parts)
        return is_view and address not in self._computed_storage

    def _define(self, value: Any, node: fx.Node) -> None:
        if id(value) in self._nodes:  # An in-place operator returns its argument.
            return
        self._nodes[id(value)] = node
        self._alive.append(value)
        if isinstance(value, Tensor) and value.numel() and value not in self.scratch:
            self._computed_storage.add(address_of(value))

    def reference(self, value: Any) -> Any:
        if isinstance(value, _LITERALS):
            return value
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, Tensor):
                self.scratch.note_use(part, self._step)
        if id(value) not in self._nodes:
            if type(value) in (list, tuple):
                return [self.reference(item) for item in value]
            if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
                return self.graph.call_function(type(value), tuple(map(self.reference, value)))
            if isinstance(value, Tensor) and address_of(value) in self._computed_storage:
                raise RuntimeError("A tensor inside a graph was made without an operator.")
            with self.graph.inserting_before():
                self._nodes[id(value)] = self.graph.placeholder(f"frozen_{len(self.frozen)}")
            self.frozen[self._nodes[id(value)]] = value
        return self._nodes[id(value)]


def _join_launches(graph: fx.Graph, frozen: dict[fx.Node, Any]) -> None:
    """Make one call of each series of launches. It is given the tensors that torch computes."""
    for are_launches, group in groupby(list(graph.nodes), lambda node: node.target is _LAUNCH):
        if not are_launches:
            continue
        nodes = list(group)
        series = native.Series()
        computed = []
        for node in nodes:
            arguments: Any = fx.map_arg(node.args, lambda source: frozen.get(source, native.LATER))
            series.add(*arguments)
            computed += [x for x in node.args if isinstance(x, fx.Node) and x not in frozen]
        with graph.inserting_before():
            holder = graph.placeholder(f"frozen_{len(frozen)}")
        frozen[holder] = series
        with graph.inserting_before(nodes[0]):
            graph.call_method("run", (holder, *computed))
        for node in nodes:
            graph.erase_node(node)


class Replay:
    """A finished recording."""

    def __init__(self, recorder: _Recorder, outputs: list[Tensor]) -> None:
        graph = recorder.graph
        recorder.scratch.lay_out()
        frozen = {node: recorder.scratch.moved(value) for node, value in recorder.frozen.items()}
        _join_launches(graph, frozen)
        # A series of launches holds only addresses, so their memory must not be freed.
        self._memory = [x.untyped_storage() for x in frozen.values() if isinstance(x, Tensor)]
        for node in frozen:
            if not node.users:
                graph.erase_node(node)
        self._inputs = [frozen[node] for node in graph.nodes if node.op == "placeholder"]
        self._steps = fx.GraphModule({}, graph).forward
        self._outputs = outputs

    def run(self) -> None:
        for output, fresh in zip(self._outputs, self._steps(*self._inputs), strict=True):
            output.copy_(fresh)


def record(function: Callable[[], list[Tensor]]) -> Callable[[], None]:
    """Run `function`. Return a replay that refreshes the tensors which it returned, in place."""
    recorder = _Recorder()
    with torch.compiler.set_stance("force_eager"), _AsOnAGpu(), Substitutes(), recorder:
        outputs = function()
    recorder.graph.output(recorder.reference(outputs))
    return Replay(recorder, outputs).run
