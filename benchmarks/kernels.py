"""Our Triton kernels on a GPU, beside plain torch and the time that their memory traffic takes.

Needs only torch and Triton: `python -m benchmarks.kernels`. The cache is emptied before each run.
"""

from functools import partial
from itertools import product

import torch
from triton.testing import do_bench

from benchmarks.rig import KERNELS, STAGES, TWINS, Rig, Sizes, captured
from sglang_lilicorr.kernels.logit_stats import logit_stats

MASK = 151_669
HEAD_AND_TREE = ("head", "find", "graft", "grow")
PAPERS_HEAD_MS = 0.28


def in_a_graph(rig: Rig, stages: tuple[str, ...], ops=KERNELS) -> float:
    state = dict(vars(rig.state))
    milliseconds = do_bench(captured(partial(rig.run, ops, stages)), return_mode="median")
    vars(rig.state).update(state)  # The graph's own results are freed with it.
    return milliseconds


def drafting() -> None:
    source = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    bytes_a_ms = 2 * source.nbytes / do_bench(source.clone)
    print(f"Drafting, in CUDA graphs. The floor is at a copy's {bytes_a_ms / 1e6:.0f} GB/s.")
    print("batch width stage           ours   torch   floor")
    for requests, width in product((1, 8, 64), (16, 32, 64)):
        rig = Rig(requests, width, Sizes())
        rig.run()
        for stages in (*((stage,) for stage in STAGES), HEAD_AND_TREE):
            times = [in_a_graph(rig, stages, ops) for ops in (KERNELS, TWINS)]
            floor = sum(map(rig.bytes_moved, stages)) / bytes_a_ms
            name = "head and tree" if stages == HEAD_AND_TREE else stages[0]
            print(f"{requests:5} {width:5} {name:13}", *(f"{ms:7.3f}" for ms in (*times, floor)))
        if requests == 1:
            verdict = "met" if times[0] < PAPERS_HEAD_MS else "missed"
            print(f"The goal of {PAPERS_HEAD_MS} ms for head and tree is {verdict}.")


def by_softmax(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    p = logits.softmax(1)
    return *p.topk(2), torch.special.entr(p).sum(1)


def diffusion() -> None:
    print("A diffusion step's logit_stats")
    ways = {"kernel": lambda x: logit_stats(x, MASK), "softmax": by_softmax, "read": torch.sum}
    for rows in (4, 32, 256, 1024):
        logits = torch.randn(rows, Sizes.vocab, device="cuda")
        times = {name: do_bench(partial(way, logits)) for name, way in ways.items()}
        print(f"{rows:5} rows", *(f"{name} {ms:.3f}" for name, ms in times.items()), sep="  ")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds")
    drafting()
    diffusion()
