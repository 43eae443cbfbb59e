"""The bound: one token for each read of a model's weights, which only speculation can pass."""

import time
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file


class Bound:
    def __init__(self, model: Path):
        tensors = load_file(model / "model.safetensors").values()
        self._matrices = [tensor.float() for tensor in tensors if tensor.ndim == 2]

    def seconds(self) -> float:
        """For one read in float32. MKL's matrix-vector product is the fastest reader known here."""
        vectors = [torch.ones(matrix.shape[1]) for matrix in self._matrices]
        times = []
        for _ in range(9):
            started = time.perf_counter()
            for matrix, vector in zip(self._matrices, vectors, strict=True):
                torch.mv(matrix, vector)
            times.append(time.perf_counter() - started)
        return median(times)
