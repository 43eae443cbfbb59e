"""SGLang's layers with our C++ kernels in them, against their own versions in torch."""

import pytest
import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.models.dflash import DFlashGroupedConv
from torch.testing import assert_close

from sglang_lilicorr.cpu.recorder import record
from sglang_lilicorr.host.cpu_platform import fused_layers
from sglang_lilicorr.host.cpu_platform.linear import use_cpu_linear
from sglang_lilicorr.kernels.launch import LaunchObserver


class Kernels(LaunchObserver):
    def __init__(self):
        super().__init__()
        self.names = []

    def launched(self, target, args, kwargs, result):
        if target.__name__ == "launch":
            self.names.append(args[0])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def check(layer, inputs, kernels):
    """`layer` runs these kernels, and gives what its torch version gives."""
    fused_layers.register(layer)
    with Kernels() as seen:
        result = layer(*inputs)
    assert seen.names == kernels
    slack = {"atol": 0.04, "rtol": 0.02} if inputs[-1].dtype == torch.bfloat16 else {}
    assert_close(result, layer.forward_native(*inputs), **slack)


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@DTYPES
@pytest.mark.parametrize("shape", [(1, 576), (300, 70), (5, 3, 20)])
def test_rms_norm(shape, dtype):
    norm = RMSNorm(shape[-1], weight_dtype=dtype)
    norm.weight.normal_()
    x, residual = torch.randn(2, shape[0], 2, *shape[1:]).to(dtype)[:, :, 1]
    check(norm, [x], ["rms_norm"])
    check(norm, [x, residual], ["rms_norm"])


def test_an_unusual_norm_stays_in_torch():
    x = torch.randn(3, 16)
    check(RMSNorm(16, var_hidden_size=8), [x], [])
    check(RMSNorm(16), [x, x, x], [])
    check(RMSNorm(16, weight_dtype=torch.float16), [x.half()], [])


@DTYPES
@pytest.mark.parametrize("shape", [(1, 3072), (400, 2, 42)])
def test_silu_and_mul(shape, dtype):
    x = torch.randn(shape).to(dtype)
    x[0, ..., :2] = torch.tensor([-200, 200])
    check(SiluAndMul(), [x], ["silu_and_mul"])


@DTYPES
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rotated", [24, 8])
def test_rotary_embedding(rotated, is_neox, dtype):
    rope = RotaryEmbedding(24, rotated, 50, 10000, is_neox, dtype)
    query, key, _ = torch.randn(7, 120).to(dtype).split([72, 24, 24], dim=1)
    check(rope, [torch.randint(50, (7,)), query, key], ["rotate", "rotate"])
    with pytest.raises(RuntimeError, match="out of range"):
        rope(torch.full((7,), 50), query, key)


@pytest.mark.parametrize(("block", "taps", "group"), [(8, 2, 32), (5, 3, 6)])
def test_dflashs_convolution(block, taps, group):
    conv = DFlashGroupedConv(96, block, taps, group)
    conv.base_kernel.normal_()
    x, changes = torch.randn(3 * block, 96), torch.randn(3 * block, 2, taps, 96 // group)[:, 1]
    with Kernels() as seen:
        result = fused_layers._convolve.hook(None, conv, x, changes, 1)
    assert seen.names == ["convolve_blocks"]
    with torch.compiler.set_stance("force_eager"):
        assert_close(result, conv._convolve(x, changes, 1))


def test_a_captured_product_reads_the_only_copy_of_the_weights():
    layer, x, (old, new) = ReplicatedLinear(32, 48), torch.randn(5, 32), torch.randn(2, 48, 32)
    layer.weight.copy_(old)
    layer.bias.fill_(1)
    use_cpu_linear(layer)
    output = torch.empty(5, 48)
    with Kernels() as seen:
        assert_close(layer(x)[0], x @ old.T + 1)
    assert seen.names == ["linear"]
    replay = record(lambda: [output.copy_(layer(x)[0])])
    layer.weight.copy_(new)
    replay()
    assert_close(output, x @ new.T + 1)
