"""Milliseconds for all products of one SmolLM2 forward on a CPU: ours, MKL's and oneDNN's."""

import time
from statistics import median

import torch
import torch.nn.functional as F

from sglang_lilicorr.kernels.linear import linear

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30 + [(49152, 576)]
ROWS = (1, 4, 8, 16, 32, 64, 256)


def on_onednn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def milliseconds(product, weights: list[torch.Tensor], rows: int) -> float:
    inputs = {size: torch.randn(rows, size) for _, size in SHAPES}
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for weight in weights:
            product(inputs[weight.shape[1]], weight)
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


if __name__ == "__main__":
    dense = [torch.randn(shape) for shape in SHAPES]
    packed = [torch.ops.mkldnn._reorder_linear_weight(weight, 16) for weight in dense]
    ways = {
        "MKL (`F.linear`)": (F.linear, dense),
        "MKL, with the weights on the left": (lambda x, weight: weight @ x.T, dense),
        "oneDNN": (on_onednn, dense),
        "oneDNN, on a packed copy": (on_onednn, packed),
        "Ours": (linear, dense),
    }
    print("| Rows |", " | ".join(map(str, ROWS)), "|")
    for name, way in ways.items():
        print(f"| {name} |", " | ".join(f"{milliseconds(*way, rows):.0f}" for rows in ROWS), "|")
