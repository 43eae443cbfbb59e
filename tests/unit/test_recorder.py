"""A recording is as strict as a CUDA graph."""

import pytest
import torch

from sglang_lilicorr.cpu import layers
from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.kernels import native
from sglang_lilicorr.kernels.launch import kernel
from sglang_lilicorr.kernels.linear import linear
from sglang_lilicorr.tree.lattice import Lattice


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], autouse=True)
def mode(request):
    with request.param():
        yield


def recorded(function):
    outputs = []

    def run():
        outputs.append(function())
        return outputs

    return record(run), outputs[0]


def test_sees_what_is_copied_into_its_tensors():
    source, cache = torch.arange(4.0), torch.zeros(4)

    def function():
        total = torch.zeros(2)
        total[:1] += source[1:].sum()
        low, high = source.double().split(2)
        cache[2:].add_(high)
        return total + low

    replay, output = recorded(function)
    source.copy_(torch.tensor([10.0, 20, 30, 40]))
    replay()
    replay()
    assert output.tolist() == [100, 20]
    assert cache.tolist() == [0, 0, 62, 83]


def test_freezes_tensors_numbers_and_branches():
    state = {"x": torch.ones(1), "scale": 2, "mask": None}

    def function():
        y = state["x"] * state["scale"]
        return y if state["mask"] is None else y * state["mask"]

    replay, output = recorded(function)
    state.update(x=torch.full((1,), 5.0), scale=3, mask=torch.zeros(1))
    replay()
    assert output.tolist() == [2]


def test_a_kernel_may_loop_over_fresh_values():
    count = torch.tensor(2)
    numbers = kernel(lambda n: list(range(int(n))))
    total = kernel(lambda values: torch.tensor([sum(values)]))
    replay, output = recorded(lambda: total(numbers(count + 1)) * 2)
    count.fill_(4)
    replay()
    assert output.tolist() == [20]


@pytest.mark.parametrize(
    "sync",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0] > 0),
        lambda x: int(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
    ],
)
def test_refuses_a_host_sync(sync):
    source = torch.ones(3)
    with pytest.raises(RuntimeError, match="sync with the host"):
        record(lambda: [sync(source)])


def test_kernels_take_and_give_named_tuples():
    source = torch.ones(2)
    swap = kernel(lambda pair: Lattice(pair.log_probs + 1, pair.tokens + 1))
    replay, output = recorded(lambda: swap(swap(Lattice(source * 2, source * 3))).tokens * 10)
    source.fill_(2)
    replay()
    assert output.tolist() == [60, 60]


def mixed_layers(x, weight, depth):
    """Kernels and torch operators read each other's results, views and all, early and late."""
    residual, first = x, None
    for layer in range(depth):
        x, residual = layers.add_and_rms_norm(x, residual, weight[0], 1e-6)
        x = layers.silu_and_mul(linear(x, weight))
        first = x.split(4, dim=1)[1] if first is None else first
        x = x.tanh() if layer % 2 else x.mul_(2)
    return torch.cat([x, residual, first], dim=1)


def test_kernels_share_memory_within_and_between_graphs():
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 8), [torch.randn(rows, 8) for rows in (3, 70, 5)]
    graphs = [recorded(lambda x=x: mixed_layers(x, weight, 6)) for x in inputs]
    for tensor in (weight, *inputs):
        tensor.normal_()
    for replay, _ in graphs:
        replay()
    for x, (_, output) in zip(inputs, graphs, strict=True):
        assert torch.equal(output, mixed_layers(x, weight, 6))


def test_a_series_of_kernels_is_one_call_on_frozen_tensors(monkeypatch):
    calls, run = [], native.run
    monkeypatch.setattr(native, "run", lambda launches: calls.append(launches) or run(launches))
    state = {"weight": 2 * torch.eye(4)}
    x = torch.ones(1, 4)
    replay, output = recorded(lambda: linear(linear(x, state["weight"]), state["weight"]))
    state["weight"] = torch.zeros(4, 4)
    x.fill_(3)
    calls.clear()
    replay()
    assert output.tolist() == [[12] * 4]
    assert len(calls) == 1


def test_torchs_products_and_norms_become_kernels(monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 8), torch.randn(8, 8)
    layer, norm = torch.nn.Linear(8, 8), torch.nn.RMSNorm(8, 1e-6)

    def function():
        return torch.matmul(norm(layer(x)), weight.T) @ weight

    names, encode = [], native.encode
    monkeypatch.setattr(native, "encode", lambda *args: names.append(args[0]) or encode(*args))
    replay, output = recorded(function)
    assert names[:3] == ["linear", "rms_norm", "linear"]
    x.normal_()
    replay()
    torch.testing.assert_close(output, function())


def test_a_graph_keeps_the_memory_that_it_froze():
    x, weight = torch.ones(1, 1024), torch.ones(1024, 1024)
    replay, output = recorded(lambda: linear(x, weight))
    weight.set_(torch.zeros(1024, 1024))
    replay()
    assert output.min() == 1024


def test_refuses_to_reshape_a_kernels_result_in_place():
    with pytest.raises(RuntimeError, match="again in each replay"):
        record(lambda: [linear(torch.ones(4, 4), torch.ones(4, 4)).t_() * 2])
