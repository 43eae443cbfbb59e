"""The turns of `benchmarks.speed`, the ratios that they give, and which still need more turns."""

import json
import math
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import t

from sglang_lilicorr.bench.systems import OURS, PLAIN, STOCK

RANDOM = "random drafter"
LLAMA_CPP = "llama.cpp"
LLAMA_CPP_Q8 = "llama.cpp Q8_0"
BOUND = "the bound"
ALL = "all"
"""As a cell's category, it pools the turns of every category."""
WIDEST_MARGIN = 1.07
FEWEST_TURNS = 3


class Traffic(StrEnum):
    BURST = "burst"
    SAMPLED = "temperature 1"
    POISSON = "Poisson arrivals"


class Cell(NamedTuple):
    traffic: Traffic
    requests: int
    category: str

    def ratios(self) -> list[tuple[str, str]]:
        """The numerator and the denominator of each ratio that has a target."""
        if self.traffic is not Traffic.BURST:
            return [(OURS, PLAIN)]
        bound = [(OURS, BOUND), (PLAIN, BOUND)] if self.requests == 1 else []
        return [(OURS, LLAMA_CPP), (OURS, STOCK), (OURS, PLAIN), (RANDOM, PLAIN), *bound]

    def turns_a_round(self) -> int:
        """A turn of few prompts is short, and says little."""
        return {1: 3, 4: 2}.get(self.requests, 1)


class Ratio(NamedTuple):
    value: float
    margin: float
    """The 95% interval reaches from the value over this factor to the value times it."""
    turns: int

    def __str__(self) -> str:
        spread = f" ±{100 * (self.margin - 1):.0f}%" if self.turns > 1 else ""
        return f"{self.value:.2f}{spread}" if self.turns else ""


class Results:
    def __init__(self, path: Path, rival_turns: int):
        self._rival_turns = rival_turns
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self._rows = [json.loads(line) for line in lines]

    def add(self, cell: Cell, prompts: int, turns: dict[str, dict]) -> None:
        self._rows.append({"cell": list(cell), "prompts": prompts, "turns": turns})
        with self._path.open("a") as file:
            print(json.dumps(self._rows[-1]), file=file)

    def turns_of(self, cell: Cell) -> int:
        return len(self._with(cell))

    def systems_to_run(self, cell: Cell) -> list[str]:
        """Q8_0 has no target, so it takes only one turn at each load, on the chat prompts."""
        pairs = []
        for pair in cell.ratios():
            ratio = self.ratio(cell, *pair)
            is_rival = cell.requests > 1 and pair[1] in (LLAMA_CPP, STOCK)
            if is_rival and ratio.turns >= self._rival_turns:
                continue
            if ratio.turns < FEWEST_TURNS or ratio.margin > WIDEST_MARGIN:
                pairs.append(pair)
        wanted = {OURS, *(name for pair in pairs for name in pair)} if pairs else set()
        is_chat_burst = cell.traffic is Traffic.BURST and cell.category == "mt_bench"
        if is_chat_burst and not self._with(cell, LLAMA_CPP_Q8):
            wanted.add(LLAMA_CPP_Q8)
        # The two sides of the closest ratios take neighbouring turns.
        order = LLAMA_CPP_Q8, LLAMA_CPP, STOCK, OURS, BOUND, PLAIN, RANDOM
        return [name for name in order if name in wanted]

    def requests_a_second(self, cell: Cell, system: str) -> float:
        """By the cell's first turn, so that it stays the same throughout a run."""
        row = self._with(cell, system)[0]
        return row["prompts"] / row["turns"][system]["seconds"]

    def speed(self, cell: Cell, system: str) -> float:
        tokens, seconds = self._totals(cell, system).sum(0)[0]
        return tokens / seconds if seconds else math.nan

    def ratio(self, cell: Cell, over: str, under: str) -> Ratio:
        """Of tokens a second, with a jackknife interval over the turns, and so over the prompts."""
        turns = self._totals(cell, over, under)
        if not len(turns):
            return Ratio(math.nan, math.inf, 0)
        whole, count = turns.sum(0), len(turns)
        value = math.exp(np.log(whole) @ [1, -1] @ [1, -1])
        if count == 1:
            return Ratio(value, math.inf, 1)
        without_one = np.log(whole - turns) @ [1, -1] @ [1, -1]
        error = math.sqrt((count - 1) * without_one.var())
        return Ratio(value, math.exp(t.ppf(0.975, count - 1) * error), count)

    def show(self, cells: list[Cell]) -> None:
        bursts = []
        measured = (cell for cell in cells if cell.traffic is Traffic.BURST)
        for requests, group in groupby(measured, key=lambda cell: cell.requests):
            bursts += [*group, Cell(Traffic.BURST, requests, ALL)]
        names = PLAIN, STOCK, LLAMA_CPP, LLAMA_CPP_Q8, OURS, BOUND
        _print_table(names, {c: [f"{self.speed(c, name):.0f}" for name in names] for c in bursts})
        pairs = bursts[0].ratios()
        others = Traffic.POISSON, Traffic.SAMPLED
        rows = {
            cell: [self.ratio(cell, *pair) for pair in pairs]
            + [self.ratio(cell._replace(traffic=traffic), OURS, PLAIN) for traffic in others]
            for cell in bursts
        }
        _print_table([*(f"{over} over {under}" for over, under in pairs), *others], rows)
        compared = [row for row in self._rows if "unlike_plain" in row["turns"][OURS]]
        unlike = sum(row["turns"][OURS]["unlike_plain"] for row in compared)
        print(f"{unlike} of {sum(row['prompts'] for row in compared)} answers differ from plain's.")

    def _with(self, cell: Cell, *systems: str) -> list[dict]:
        key = list(cell[:2] if cell.category == ALL else cell)
        rows = (row for row in self._rows if row["cell"][: len(key)] == key)
        return [row for row in rows if set(systems) <= row["turns"].keys()]

    def _totals(self, cell: Cell, *systems: str) -> np.ndarray:
        """[turns, systems, 2]: tokens and seconds, of the turns that all these systems took."""
        turns = [row["turns"][name] for row in self._with(cell, *systems) for name in systems]
        pairs = [(turn["tokens"], turn["seconds"]) for turn in turns]
        return np.array(pairs, dtype=float).reshape(-1, len(systems), 2)


def _print_table(columns, rows: dict[Cell, list]) -> None:
    print("| Requests | Prompts |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 2) + "|")
    for cell, values in rows.items():
        cells = (str(value).replace("nan", "") for value in values)
        print(f"| {cell.requests} | {cell.category} |", " | ".join(cells), "|")
    print()
