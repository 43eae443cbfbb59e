"""The statistics kernel: its twin, the kernel under Triton's interpreter, and its compilation."""

import os
import subprocess
import sys

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from harness.kernels.logit_cases import assert_right, awkward_logits
from sglang_lilicorr.kernels import logit_stats_triton as kernels
from sglang_lilicorr.kernels.logit_stats import logit_stats_torch

SHAPES = [(11, 0), (4096, 4095), (4097, 4096), (10_000, 5000), (151_936, 151_669)]


@pytest.mark.parametrize(("vocab", "excluded"), SHAPES)
def test_the_twin_is_the_softmaxs(vocab, excluded):
    logits = awkward_logits(vocab, excluded)
    assert_right(logit_stats_torch(logits, excluded), awkward_logits(vocab, excluded), excluded)
    assert logits.equal(awkward_logits(vocab, excluded))


def test_so_is_the_kernel_under_the_interpreter(pytestconfig):
    script = f"""
import torch
from sglang_lilicorr.kernels.logit_stats_triton import logit_stats_triton
from harness.kernels.logit_cases import assert_right, awkward_logits
for vocab, excluded in {SHAPES}:
    logits = awkward_logits(vocab, excluded)
    padded = torch.nn.functional.pad(logits, (0, 5), value=99)[:, :vocab]
    top, floats = logit_stats_triton(padded, excluded)
    assert_right((top, *floats), logits, excluded)
assert logit_stats_triton(torch.full((1, 5000), torch.nan), 0)[0].item() == 1
"""
    env, root = os.environ | {"TRITON_INTERPRET": "1"}, pytestconfig.rootpath
    result = subprocess.run([sys.executable, "-c", script], env=env, cwd=root, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile(architecture):
    for kernel, types, size in (
        (kernels.scan_tiles, "*fp32 *fp32 *i32 i32 i32 i32 constexpr", {"TILE": kernels.TILE}),
        (kernels.merge_tiles, "*fp32 *i32 *i64 *fp32 i32 constexpr", {"TILES": 64}),
    ):
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types.split(), strict=True)), size)
        assert triton.compile(source, GPUTarget("cuda", architecture, 32)).asm["cubin"]
