"""Our share of a step beside the target's attention, as the context grows tenfold, on a CPU.

One request, at the shapes of SmolLM2-135M and its bundled drafter.
Run it as `python -m benchmarks.context_growth`.
"""

import torch
from torch.utils.benchmark import Timer

from harness.kernels.rig import Rig, Sizes
from sglang_lilicorr.cpu.attention import Attention, Layer
from sglang_lilicorr.cpu.sequences import Visibility, sequences_of

WIDTH, BLOCK = 16, 8
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64
TARGET_LAYERS, DRAFT_LAYERS = 30, 2


def milliseconds(function) -> float:
    timer = Timer("f()", globals={"f": function}, num_threads=torch.get_num_threads())
    return 1000 * timer.blocked_autorange(min_run_time=2).median


def attention(context: int, width: int, layers: int) -> float:
    table, row = torch.arange(context + width).int()[None], torch.zeros(1, dtype=torch.long)
    caches = torch.randn(layers, 2, context + width, KV_HEADS, HEAD_DIM)
    queries = torch.randn(width, HEADS, HEAD_DIM)

    def run() -> None:
        cached, visibility = torch.tensor([context]), Visibility(True, -1)
        attend = Attention(sequences_of(table, row, cached, width, None))
        for keys, values in caches:
            attend(queries, Layer(keys, values, visibility, HEAD_DIM**-0.5))

    return milliseconds(run)


def measure(context: int) -> dict[str, float]:
    sizes = Sizes(576, 49_152, BLOCK, 8, 128, context, "cpu", torch.float32)
    rig = Rig(1, WIDTH, sizes)
    rig.inputs.lengths.fill_(context - 1)
    return {
        "head, lookup, tree, mask and accept": milliseconds(rig.run),
        "the draft's attention": attention(context, BLOCK, DRAFT_LAYERS),
        "the target's attention": attention(context, WIDTH, TARGET_LAYERS),
    }


if __name__ == "__main__":
    short, long = measure(800), measure(8000)
    for part, before in short.items():
        print(f"{part}: {before:.2f} ms at 800 tokens, {long[part]:.2f} at 8,000", end="")
        print(f" ({long[part] / before:.1f}x)")
