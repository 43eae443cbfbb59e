"""Times our server beside plain decoding, stock DFLASH, llama.cpp and the bound.

All servers are up together, and take turns on the same prompts in changing order.
`benchmarks.report` runs this.
"""

import os
import random
import tempfile
from contextlib import ExitStack
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType

from harness.models.retargeted import as_gguf
from harness.speed import llama_cpp
from harness.speed.bound import Bound
from harness.speed.table import (
    BOUND,
    LLAMA_CPP,
    LLAMA_CPP_Q8,
    RANDOM,
    Cell,
    Context,
    Results,
    Traffic,
)
from sglang_lilicorr import envs
from sglang_lilicorr.bench import systems
from sglang_lilicorr.bench.load import take_turn
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bench.systems import OURS, PLAIN, STOCK
from sglang_lilicorr.bundled import DEMO_DRAFTER, DEMO_TARGET
from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.local_server import launched_server

CATEGORIES = {
    Context.SHORT: ["math_reasoning", "mt_bench", "qa"],
    Context.LONG: ["summarization", "rag"],
}
PROMPT_TOKENS = {Context.SHORT: range(900), Context.LONG: range(500, 800)}
"""Sixteen of the longest fit the KV pool together."""
ANSWER_TOKENS = 64
POISSON_LOAD = 0.8
"""Requests arrive at this share of the rate at which plain decoding answers a burst."""

LOADS = 1, 4, 16
GRID = [Cell(*parts) for parts in product(Context, (Traffic.GREEDY, Traffic.SAMPLED), LOADS)]
HEADLINE = Cell(Context.SHORT, Traffic.GREEDY, 1)
CROWD = Cell(Context.SHORT, Traffic.GREEDY, 48)
ARRIVALS = [Cell(Context.SHORT, Traffic.POISSON, requests) for requests in LOADS]
CELLS = [*GRID, CROWD, *ARRIVALS]


class Prompt(NamedTuple):
    category: str
    tokens: list[int]


def systems_of(cell: Cell, turn: int) -> list[str]:
    """They are in the order of their turns, in which the closest rivals are neighbours.

    The slow rivals would take most of the run's time, so they take only a cell's first turns.
    """
    if cell not in GRID:
        return [OURS, PLAIN]
    is_headline = cell == HEADLINE
    is_early = turn < (21 if is_headline else 6 if cell.requests == 1 else 3)
    takes_part = {
        LLAMA_CPP_Q8: is_early and is_headline,
        LLAMA_CPP: is_early,
        STOCK: is_early or cell.requests == 1,
        OURS: True,
        BOUND: is_headline,
        PLAIN: True,
        RANDOM: cell._replace(requests=1) == HEADLINE and (is_early or not is_headline),
    }
    return [name for name in takes_part if takes_part[name]]


def prompts_a_turn(cell: Cell) -> int:
    if cell.traffic is Traffic.POISSON:
        return max(2 * cell.requests, 4)
    has_second_wave = cell.context is Context.SHORT and cell.requests in LOADS[1:]
    return cell.requests * (2 if has_second_wave else 1)


def turns_a_round(cell: Cell) -> int:
    """A short turn says little, so its cell gets more of them."""
    if cell == HEADLINE:
        return 15
    if cell in GRID and cell.context is Context.SHORT:
        return 6 if cell.requests == 1 else 4
    return 3 if prompts_a_turn(cell) == 1 else 1


def read_prompts(spec_bench: Path, model: Path, context: Context) -> list[Prompt]:
    """The categories alternate, so that any stretch of the list has all of them."""
    tokenizer = load_tokenizer(str(model), trust_remote_code=False)
    groups = []
    for category, group in read_groups(str(spec_bench), None, CATEGORIES[context]).items():
        fitting = [
            p for p in sample(tokenizer, group, len(group)) if len(p) in PROMPT_TOKENS[context]
        ]
        random.Random(0).shuffle(fitting)
        groups.append([Prompt(category, tokens) for tokens in fitting])
    return [prompt for one_of_each in zip(*groups, strict=False) for prompt in one_of_each]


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
        self.urls = {}
        # The smaller KV pool lets the servers be up together.
        flags = ["--model-path", str(model), "--dtype", "float32", "--max-total-tokens", "16384"]
        env = os.environ | {envs.KEEP_WINDOW.name: "0"}  # No run gains from an earlier one.
        for system in (
            systems.System(PLAIN),
            systems.stock(DEMO_DRAFTER),
            systems.ours(DEMO_DRAFTER),
            systems.ours(shuffled(DEMO_DRAFTER, folder / "random"), RANDOM),
        ):
            server = stack.enter_context(launched_server([*flags, *system.args], env))
            server.wait()
            self.urls[system.name] = server.url
        self._bound = Bound(model)
        self._llama_server = llama_server
        self._ggufs = {
            name: as_gguf(str(model), folder / f"{kind}.gguf", GGMLQuantizationType[kind])
            for name, kind in ((LLAMA_CPP, "F32"), (LLAMA_CPP_Q8, "Q8_0"))
        }

    def turn(self, system: str, cell: Cell, prompts: list[list[int]], arrivals=None) -> dict:
        """Under Poisson arrivals, `seconds` is the sum of the requests' own times."""
        temperature = float(cell.traffic is Traffic.SAMPLED)
        if system == BOUND:
            return {"tokens": 1, "seconds": self._bound.seconds()}
        if system in self._ggufs:
            # Idle slots keep their KV and slow llama.cpp down, so it gets just the slots it needs.
            with llama_cpp.serve(self._llama_server, self._ggufs[system], cell.requests) as url:
                llama_cpp.take_turn(url, [prompts[0][:8]], 4, 1, temperature)
                tokens, seconds = llama_cpp.take_turn(
                    url, prompts, ANSWER_TOKENS, cell.requests, temperature
                )
            return {"tokens": tokens, "seconds": seconds}
        limits = [ANSWER_TOKENS] * len(prompts)
        clients = len(prompts) if arrivals else cell.requests
        turn = take_turn(self.urls[system], prompts, limits, clients, temperature, arrivals)
        waited = sum(reply.first_seconds + reply.later_seconds for reply in turn.replies)
        seconds = waited if arrivals else turn.seconds
        return {"tokens": turn.tokens, "seconds": seconds, "answers": turn.answers}


def poisson_arrivals(results: Results, cell: Cell, seed: int) -> list[float]:
    """The rate comes from plain decoding's first bursts, so it is the same throughout a run."""
    burst = cell._replace(traffic=Traffic.GREEDY)
    rows = results.rows_of(burst, PLAIN)[: turns_a_round(burst)]
    rate = len(rows) * prompts_a_turn(burst) / sum(row["turns"][PLAIN]["seconds"] for row in rows)
    rng = random.Random(seed)
    gaps = [rng.expovariate(POISSON_LOAD * rate) for _ in range(prompts_a_turn(cell) - 1)]
    return [0, *accumulate(gaps)]


def take_turns(servers: Servers, results: Results, cell: Cell, pool: list[Prompt]) -> None:
    """Give each of the cell's systems one more turn, on the pool's next prompts."""
    number = len(results.rows_of(cell))
    size = prompts_a_turn(cell)
    batch = [pool[(number * size + index) % len(pool)] for index in range(size)]
    prompts = [prompt.tokens for prompt in batch]
    arrivals = poisson_arrivals(results, cell, number) if cell in ARRIVALS else None
    names = systems_of(cell, number)[:: -1 if number % 2 else 1]
    turns = {name: servers.turn(name, cell, prompts, arrivals) for name in names}
    answers = {name: turn.pop("answers", None) for name, turn in turns.items()}
    row = {"cell": cell, "categories": [prompt.category for prompt in batch], "turns": turns}
    row["prompt_tokens"] = sum(map(len, prompts))
    if cell.traffic is not Traffic.SAMPLED:
        row["unlike_plain"] = sum(map(list.__ne__, answers[OURS], answers[PLAIN]))
    results.add(row)


def measure(spec_bench: Path, results: Results, rounds: int, llama_server: str) -> None:
    """Take the turns that `results` lacks."""
    if all(len(results.rows_of(cell)) >= rounds * turns_a_round(cell) for cell in CELLS):
        return
    model = download(DEMO_TARGET)
    pools = {context: read_prompts(spec_bench, model, context) for context in Context}
    with ExitStack() as stack:
        servers = Servers(stack, model, llama_server)
        warm_ups = [prompt.tokens for prompt in pools[Context.SHORT][-4:]]
        for name, traffic in product(servers.urls, (Traffic.GREEDY, Traffic.SAMPLED)):
            servers.turn(name, Cell(Context.SHORT, traffic, 4), warm_ups)
        for round_, cell in product(range(1, rounds + 1), CELLS):
            print(f"Round {round_}: {cell.context}, {cell.traffic}, {cell.requests}", flush=True)
            while len(results.rows_of(cell)) < round_ * turns_a_round(cell):
                take_turns(servers, results, cell, pools[cell.context])
