"""Run it as `python -m benchmarks.soak`. It exits with 1 after a fault or a leaked slot."""

import os
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import psutil
import typer
from transformers import AutoTokenizer

from benchmarks.soak import diffusion, speculative
from benchmarks.soak.orders import random_order
from benchmarks.soak.traffic import held_slots
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.server import Launched, launched_server
from tests.support.diffusion import Reference

ROUND, CLIENTS = 50, 8
CRAMPED = (
    "--speculative-algorithm LILICORR --enable-custom-logit-processor --chunked-prefill-size 32 "
    "--schedule-conservativeness 0.05"
)
SERVERS = [
    f"{CRAMPED} --max-total-tokens 448",
    f"{CRAMPED} --max-total-tokens 560 --page-size 16 --speculative-num-draft-tokens 12",
]

RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "13"}
"""Answers this short seldom outgrow their room."""


def launch(model: str | Path, flags: str, **env: str):
    common = ["--model-path", str(model), "--dtype", "float32", "--cuda-graph-max-bs-decode", "4"]
    return launched_server([*common, *flags.split()], os.environ | env)


def in_rounds(server: Launched, requests: int, one_round: Callable[[int], tuple]) -> Counter:
    server.wait()
    total, process = Counter(), psutil.Process(server.pid)
    while total["requests"] < requests:
        seen, lines = one_round(min(ROUND, requests - total["requests"]))
        total.update(seen, **{"leaked slots": held_slots(server.url)})
        memory = sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
        print(*lines, f"{memory / 2**20:.0f} MiB after {dict(total)}", sep="\n", flush=True)
    return total


def main(
    requests: Annotated[int, typer.Option(help="For LILICORR, over its two servers.")] = 1000,
    diffusion_model: Annotated[Path | None, typer.Option(help="From dllm_train.py.")] = None,
    diffusion_requests: int = 200,
    seed: int = 0,
) -> None:
    rng, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(DEMO_TARGET)
    total = Counter()

    def speculate(count: int) -> tuple:
        orders = [random_order(rng, tokenizer, longest=40) for _ in range(count)]
        return speculative.soak(server.url, plain.url, orders, CLIENTS)

    def unmask(count: int) -> tuple:
        return diffusion.soak(server.url, reference, rng, count, CLIENTS)

    if requests:
        with launch(DEMO_TARGET, speculative.PLAIN_FLAGS) as plain:
            for flags in SERVERS:
                print(flags)
                with launch(DEMO_TARGET, flags, **RETRACTING) as server:
                    plain.wait()
                    total.update(in_rounds(server, requests // len(SERVERS), speculate))
    if diffusion_model:
        reference = Reference(diffusion_model)
        flags = "--dllm-algorithm low_confidence --max-total-tokens 160 --context-length 64"
        print(flags)
        with launch(diffusion_model, flags) as server:
            total.update(in_rounds(server, diffusion_requests, unmask))
    print(f"In all: {dict(total)}")
    raise typer.Exit(bool(total["faults"] + total["leaked slots"]))


if __name__ == "__main__":
    typer.run(main)
