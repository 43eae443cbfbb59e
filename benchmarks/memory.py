"""A GPU's buffers and sampling peak at Qwen3-8B's shapes, counted on meta tensors.

`python -m benchmarks.memory`. The real server starts, through SGLang's own backends and graph
runners, with its kernels left out. Tensors under 256 KiB and a graph's activations are not counted.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from harness.kernels.recurrent_cases import KIMI_LINEAR, NEMOTRON, QWEN35_27B, state_bytes
from harness.servers.memory import CONTEXT, REQUESTS, count, save_models
from harness.servers.server import Folders, Zygote


def recurrent_layers(width: int = 32) -> None:
    print(f"A verify in recurrent layers, {REQUESTS} x {width} nodes; GiB")
    print("target        a state for each node    ours")
    targets = {"Qwen3.5-27B": QWEN35_27B, "Nemotron 3.5": NEMOTRON, "Kimi Linear": KIMI_LINEAR}
    for name, sizes in targets.items():
        each_node, ours = state_bytes(sizes, REQUESTS, width)
        print(f"{name:13} {each_node / 2**30:21.1f} {ours / 2**30:7.2f}")


def main() -> None:
    recurrent_layers()
    with tempfile.TemporaryDirectory() as scratch:
        save_models(Path(scratch))
        print(f"Qwen3-8B, context {CONTEXT}, {REQUESTS} requests; GB")
        print("backend      stock    ours    more  reserved")
        with closing(Zygote(Folders(scratch))) as zygote:
            for backend in ("triton", "flashinfer", "fa3"):
                stock = count(zygote, Path(scratch), "DFLASH", backend)["buffers"]
                ours = count(zygote, Path(scratch), "LILICORR", backend)
                figures = stock, ours["buffers"], ours["buffers"] - stock, ours["reserved"]
                print(f"{backend:10}", *(f"{size / 1e9:7.2f}" for size in figures), flush=True)
    print(f"Sampling {REQUESTS} x 16 nodes, at its peak; GB")
    for name, size in ours["sampling"].items():
        print(f"{name:22} {size / 1e9:5.2f}")


if __name__ == "__main__":
    main()
