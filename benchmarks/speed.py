"""The project's speed targets: ours beside plain decoding, stock DFLASH, llama.cpp and the bound.

All servers are up together, and take turns on the same prompts in changing order. Each turn is
appended to OUTPUT/turns.jsonl, so a run that was stopped goes on where it was.
"""

import json
import os
import random
import tempfile
import time
from contextlib import ExitStack
from itertools import accumulate, count, product
from pathlib import Path
from typing import Annotated

import torch
import typer
from gguf import GGMLQuantizationType

from harness.models.retargeted import as_gguf
from harness.speed import llama_cpp
from harness.speed.bound import Bound
from harness.speed.table import BOUND, LLAMA_CPP, LLAMA_CPP_Q8, RANDOM, Cell, Results, Traffic
from sglang_lilicorr.bench import machine, systems
from sglang_lilicorr.bench.load import take_turn
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bench.systems import OURS, PLAIN
from sglang_lilicorr.bundled import DEMO_DRAFTER, DEMO_TARGET
from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.local_server import launched_server

CATEGORIES = ["math_reasoning", "mt_bench", "qa"]
PROMPTS_A_TURN = {1: 2, 4: 8, 16: 32, 48: 48}
ANSWER_TOKENS = 64
POISSON_LOAD = 0.8
"""Requests arrive at this share of the rate at which plain decoding answers a burst."""


def shuffled(drafter: Path, folder: Path) -> Path:
    """The drafter with the values of each tensor in random order. Only lookup is left to it."""
    config, tensors = load_drafter(drafter)
    torch.manual_seed(0)
    mixed = {
        name: t.flatten()[torch.randperm(t.numel())].view(t.shape) for name, t in tensors.items()
    }
    folder.mkdir()
    export_drafter(folder, config, mixed)
    return folder


class Servers:
    """Keeps the SGLang servers up, and starts llama.cpp's for each of its turns."""

    def __init__(self, stack: ExitStack, model: Path, llama_server: str) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.urls, self.pids = {}, {}
        # The smaller KV pool lets the servers be up together. No request waits for it.
        flags = ["--model-path", str(model), "--dtype", "float32", "--max-total-tokens", "16384"]
        for system in (
            systems.System(PLAIN),
            systems.stock(DEMO_DRAFTER),
            systems.ours(DEMO_DRAFTER),
            systems.ours(shuffled(DEMO_DRAFTER, folder / "random"), RANDOM),
        ):
            started = time.perf_counter()
            server = stack.enter_context(launched_server([*flags, *system.args], os.environ))
            server.wait()
            print(f"{system.name} started in {time.perf_counter() - started:.0f} s.")
            self.urls[system.name], self.pids[system.name] = server.url, server.pid
        self._llama_server = llama_server
        self._ggufs = {
            name: as_gguf(str(model), folder / f"{kind}.gguf", GGMLQuantizationType[kind])
            for name, kind in ((LLAMA_CPP, "F32"), (LLAMA_CPP_Q8, "Q8_0"))
        }

    def turn(self, system: str, cell: Cell, prompts: list[list[int]], arrivals=None) -> dict:
        """Under Poisson arrivals, `seconds` is the sum of the requests' own times."""
        if system in self._ggufs:
            # Idle slots keep their KV and slow llama.cpp down, so it gets just the slots it needs.
            with llama_cpp.serve(self._llama_server, self._ggufs[system], cell.requests) as url:
                llama_cpp.take_turn(url, [prompts[0][:8]], 4, 1)
                tokens, seconds = llama_cpp.take_turn(url, prompts, ANSWER_TOKENS, cell.requests)
            return {"tokens": tokens, "seconds": seconds}
        url = self.urls[system]
        limits = [ANSWER_TOKENS] * len(prompts)
        clients = len(prompts) if arrivals else cell.requests
        temperature = float(cell.traffic is Traffic.SAMPLED)
        turn = take_turn(url, prompts, limits, clients, temperature, arrivals)
        waited = sum(reply.first_seconds + reply.later_seconds for reply in turn.replies)
        seconds = waited if arrivals else turn.seconds
        return {"tokens": turn.tokens, "seconds": seconds, "answers": turn.answers}


def measure(servers: Servers, bound: Bound, results: Results, cell: Cell, pool: list) -> None:
    """One more turn for each system whose ratio still needs one, on the pool's next prompts."""
    if not (names := results.systems_to_run(cell)):
        return
    number, size = results.turns_of(cell), PROMPTS_A_TURN[cell.requests]
    arrivals = None
    if cell.traffic is Traffic.POISSON:
        size = max(size, 4)
        plain = results.requests_a_second(cell._replace(traffic=Traffic.BURST), PLAIN)
        rng = random.Random(number)
        arrivals = [0, *accumulate(rng.expovariate(POISSON_LOAD * plain) for _ in range(size - 1))]
    prompts = [pool[(number * size + i) % len(pool)] for i in range(size)]
    turns = {
        name: {"tokens": 1, "seconds": bound.seconds()}
        if name == BOUND
        else servers.turn(name, cell, prompts, arrivals)
        for name in (names[::-1] if number % 2 else names)
    }
    answers = {name: turn.pop("answers", None) for name, turn in turns.items()}
    if cell.traffic is not Traffic.SAMPLED and PLAIN in answers:
        turns[OURS]["unlike_plain"] = sum(map(list.__ne__, answers[OURS], answers[PLAIN]))
    results.add(cell, size, turns)


def main(
    spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")],
    output: Path,
    llama_server: str = "llama-server",
    rival_turns: Annotated[
        int, typer.Option(help="The most turns of llama.cpp and stock in a cell of 4+ requests.")
    ] = 100,
    minutes: Annotated[float, typer.Option(help="Stop after so long. 0 only reports.")] = 120,
) -> None:
    output.mkdir(parents=True, exist_ok=True)
    results = Results(output / "turns.jsonl", rival_turns)
    cells = [Cell(*parts) for parts in product(Traffic, PROMPTS_A_TURN, CATEGORIES)]
    if minutes:
        model = download(DEMO_TARGET)
        tokenizer, bound = load_tokenizer(str(model), trust_remote_code=False), Bound(model)
        groups = read_groups(spec_bench, None, CATEGORIES)
        pools = {name: sample(tokenizer, group, len(group)) for name, group in groups.items()}
        for pool in pools.values():
            random.Random(0).shuffle(pool)
        with ExitStack() as stack:
            servers = Servers(stack, model, llama_server)
            for name in servers.urls:
                servers.turn(name, Cell(Traffic.BURST, 4, "qa"), pools["qa"][-4:])
            end = time.perf_counter() + 60 * minutes
            for round_ in count():
                open_cells = [cell for cell in cells if results.systems_to_run(cell)]
                if not open_cells or time.perf_counter() > end:
                    break
                for cell in open_cells:
                    for _ in range(cell.turns_a_round()):
                        if time.perf_counter() < end:
                            measure(servers, bound, results, cell, pools[cell.category])
                print(f"Round {round_ + 1} is done.", flush=True)
            peaks = {name: machine.peak_memory(pid, "cpu") for name, pid in servers.pids.items()}
        print(json.dumps(machine.describe()))
        print("Peak memory in GiB:", {name: round(size / 2**30, 2) for name, size in peaks.items()})
    results.show(cells)


if __name__ == "__main__":
    typer.run(main)
