"""The bound: one token for each read of a model's weights, which only speculation can pass."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file

from sglang_lilicorr.kernels.linear import linear


class Bound:
    """Times one read of a model's matrices in float32."""

    def __init__(self, model: Path):
        tensors = load_file(model / "model.safetensors").values()
        matrices = [tensor for tensor in tensors if tensor.ndim == 2]
        self._all = torch.cat([matrix.flatten() for matrix in matrices]).float()
        parts = self._all.split([matrix.numel() for matrix in matrices])
        self._matrices = [p.view(m.shape) for p, m in zip(parts, matrices, strict=True)]

    def seconds(self) -> float:
        """The time of the fastest of three readers, since which one wins depends on the CPU."""
        pairs = [(matrix, torch.ones(matrix.shape[1])) for matrix in self._matrices]
        readers = (
            self._all.sum,
            lambda: [torch.mv(matrix, vector) for matrix, vector in pairs],
            lambda: [linear(vector, matrix) for matrix, vector in pairs],
        )
        return min(median(_timed(read) for _ in range(5)) for read in readers)


def _timed(read: Callable[[], object]) -> float:
    started = time.perf_counter()
    read()
    return time.perf_counter() - started
