"""Captures graphs on a CPU: it records a function's operators, to replay them without its Python.

Like a CUDA graph, a recording freezes which tensors, constants and branches the function used. A
replay sees new input only where it was copied into those very tensors. Consecutive launches of our
C++ kernels replay as one call.

A value that the function read but did not compute is called *frozen*. The memory from
`native.output` is frozen too, since `Scratch` gives it a fixed address.
"""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import cast

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import Argument
from torch.overrides import TorchFunctionMode

from sglang_lilicorr.cpu.scratch import Scratch, address_of
from sglang_lilicorr.cpu.substitutes import Substitutes
from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.launch import LaunchObserver, kernel

_aten = torch.ops.aten
_LITERALS = (bool, int, float, str, type(None), torch.dtype)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_HOST_READS = (_aten.item, _aten.is_nonzero)
# An observer is told of the functions beneath the `kernel` decorator.
_OUTPUT = inspect.unwrap(native.output)
_LAUNCH = inspect.unwrap(native.launch)


def needs_the_host(op: OpOverload, args: Sequence[object]) -> bool:
    """True if on a GPU the host would have to wait for the values of this operator's input."""
    if op.overloadpacket in _INDEXING:
        # A boolean index selects a number of elements that only the device knows.
        indices = cast(Sequence[Tensor | None], args[1])
        return any(index is not None and index.dtype == torch.bool for index in indices)
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op.overloadpacket in _HOST_READS or not tags.isdisjoint(op.tags)


class _RefuseHiddenSyncs(TorchFunctionMode):
    """Corrects `needs_the_host` for the functions that it would misjudge by their operators.

    `tolist` and `numpy` would make the host wait for a GPU, but on a CPU no operator shows that.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in (Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"{func.__name__}() would sync with the host inside a graph.")
        if func is torch.nn.functional.one_hot:
            # Its range check reads values on a CPU but not on a GPU, so it must not count.
            func = kernel(func)
        return func(*args, **(kwargs or {}))


class _Recorder(LaunchObserver):
    """Builds an fx graph of the launches that it observes."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.frozen: dict[fx.Node, object] = {}
        self.scratch = Scratch()
        self._step = 0
        self._nodes: dict[int, fx.Node] = {}
        # Values are looked up by id and by address, so none may be freed during the recording.
        self._alive: list[object] = []
        self._computed_storage: set[int] = set()

    def launched(
        self,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
    ) -> None:
        self._step += 1
        if target is _OUTPUT:
            self.scratch.add(cast(Tensor, result), self._step)
            self._alive.append(result)
            return
        is_operator = isinstance(target, OpOverload)
        if isinstance(target, OpOverload):
            self._check_replayable(target, args)
            if target.is_view and self._is_frozen_view(cast(Tensor, args[0]), result):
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

    def _check_replayable(self, op: OpOverload, args: Sequence[object]) -> None:
        if needs_the_host(op, args):
            raise RuntimeError(f"{op} would sync with the host inside a graph.")
        if torch.Tag.inplace_view in op.tags and cast(Tensor, args[0]) in self.scratch:
            raise RuntimeError(
                f"{op} would reshape a kernel's result again in each replay. "
                "Use the operator that returns a view."
            )

    def _is_frozen_view(self, source: Tensor, result: object) -> bool:
        """True for a view of a frozen tensor. Such a view is frozen too, so no replay redoes it."""
        address = address_of(source)
        parts = result if isinstance(result, list | tuple) else [result]
        is_view = all(isinstance(part, Tensor) and address_of(part) == address for part in parts)
        return is_view and address not in self._computed_storage

    def _define(self, value: object, node: fx.Node) -> None:
        """Remember that `node` computes `value`."""
        if id(value) in self._nodes:  # An in-place operator returns its argument.
            return
        self._nodes[id(value)] = node
        self._alive.append(value)
        if isinstance(value, Tensor) and value.numel() and value not in self.scratch:
            self._computed_storage.add(address_of(value))

    def reference(self, value: object) -> Argument:
        """Return what stands for `value` in the graph. A value that is new to it is frozen."""
        if isinstance(value, _LITERALS):
            return value
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, Tensor):
                self.scratch.note_use(part, self._step)
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if type(value) in (list, tuple):
            return [self.reference(item) for item in cast(Sequence[object], value)]
        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            # Each replay must build this named tuple anew, from its fresh tensors.
            return self.graph.call_function(type(value), tuple(map(self.reference, value)))
        if isinstance(value, Tensor) and address_of(value) in self._computed_storage:
            raise RuntimeError("A tensor inside a graph was made without an operator.")
        with self.graph.inserting_before():
            node = self.graph.placeholder(f"frozen_{len(self.frozen)}")
        self._nodes[id(value)] = node
        self.frozen[node] = value
        return node


def _join_launches(graph: fx.Graph, frozen: dict[fx.Node, object]) -> None:
    """Replace each run of consecutive C++ launches by one call of a `native.Series`.

    Frozen arguments are encoded now. The tensors that torch computes move between replays, so the
    call is given those.
    """
    for are_launches, group in groupby(list(graph.nodes), lambda node: node.target is _LAUNCH):
        if not are_launches:
            continue
        nodes = list(group)
        series = native.Series()
        computed = []
        for node in nodes:
            arguments = [
                frozen.get(x, native.LATER) if isinstance(x, fx.Node) else x for x in node.args
            ]
            series.add(*arguments)  # type: ignore[arg-type]
            computed += [x for x in node.args if isinstance(x, fx.Node) and x not in frozen]
        with graph.inserting_before():
            series_node = graph.placeholder(f"frozen_{len(frozen)}")
        frozen[series_node] = series
        with graph.inserting_before(nodes[0]):
            graph.call_method("run", (series_node, *computed))
        for node in nodes:
            graph.erase_node(node)


class Replay:
    """Runs a finished recording, and copies its results into the original outputs."""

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
    """Run `function` once, and return a replay that refreshes its returned tensors in place."""
    recorder = _Recorder()
    with torch.compiler.set_stance("force_eager"), _RefuseHiddenSyncs(), Substitutes(), recorder:
        outputs = function()
    recorder.graph.output(recorder.reference(outputs))
    return Replay(recorder, outputs).run
