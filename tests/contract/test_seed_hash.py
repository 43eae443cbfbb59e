import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel
from sglang_lilicorr.kernels.hashing import murmur3

seeds = torch.tensor([0, 42, -1, 2**63 - 1, -(2**40) + 7]).to(torch.uint64)
positions, columns = torch.tensor([0, 1, 77, 4096, 10**6]), torch.arange(151_900, 151_932)
theirs = torch.empty(5, 32, dtype=torch.uint32)
murmur_hash32_kernel[5, 1](seeds, positions, columns, theirs, 5, 32, BLOCK_SIZE=32)
assert torch.equal(murmur3(seeds, positions, columns), theirs.long())
"""


def test_the_cpu_platforms_hash_is_that_of_sglangs_triton_kernel():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
