"""Our Triton kernels on a GPU, beside plain torch and a bare read of the same memory.

Needs only torch and Triton: `python -m benchmarks.kernels`.
"""

import torch
from triton.testing import do_bench

from sglang_lilicorr.kernels.logit_stats import logit_stats

VOCABULARY, MASK = 151_936, 151_669


def by_softmax(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    p = logits.softmax(1)
    return *p.topk(2), torch.special.entr(p).sum(1)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}: logit_stats, vocabulary {VOCABULARY}, milliseconds")
    ways = {"kernel": lambda x: logit_stats(x, MASK), "softmax": by_softmax, "read": torch.sum}
    for rows in (4, 32, 256, 1024):
        logits = torch.randn(rows, VOCABULARY, device="cuda")
        times = {name: do_bench(lambda w=way, x=logits: w(x)) for name, way in ways.items()}
        print(f"{rows:5} rows", *(f"{name} {ms:.3f}" for name, ms in times.items()), sep="  ")


if __name__ == "__main__":
    main()
