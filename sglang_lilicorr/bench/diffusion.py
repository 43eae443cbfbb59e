"""`lilicorr bench` on a diffusion model: stock beside our rules, with and without lookahead."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from sglang_lilicorr import envs
from sglang_lilicorr.bench import figures, machine, result_files
from sglang_lilicorr.bench.load import Turn, client_of, take_turn
from sglang_lilicorr.bench.measure import Workload, state_of
from sglang_lilicorr.bench.report import ratio_text
from sglang_lilicorr.local_server import launched_server

STOCK, _GUESSING = "stock LowConfidence", ", lookahead"
_ONE_A_STEP = "top_k"
_PASSES = re.compile(r"^sglang:cuda_graph_passes_total\{.*\} (\S+)$", re.MULTILINE)


class _System(NamedTuple):
    name: str
    url: str
    rule: str | None


@dataclass
class _Measured:
    rounds: list[list[Turn]] = field(default_factory=list)
    forwards: float = 0


class DiffusionRun:
    def __init__(
        self,
        flags: Sequence[str],
        rules: Sequence[str],
        workloads: Sequence[Workload],
        repeats: int,
    ) -> None:
        # Stock would run one request at a time, and counts its forwards only in its metrics.
        most = max(workload.concurrency for workload in workloads)
        self._flags = ["--max-running-requests", str(most), "--enable-metrics", *flags]
        self._rules, self._workloads, self._repeats = rules, workloads, repeats
        self._measured: dict[int, dict[str, _Measured]] = defaultdict(dict)
        self._references: dict[int, list[list[int]]] = {}

    def measure(
        self, with_stock: bool, at_once: int, warm_ups: list[list[int]], console: Console
    ) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (without := Path(scratch, "rule.yaml")).write_text("lookahead: 0")
            servers = {
                STOCK: ["LowConfidence"],
                "": [self._rules[0], "--dllm-algorithm-config", str(without)],
                _GUESSING: [self._rules[0]],
            }
            kinds = [*servers][not with_stock :]
            for start in range(0, len(kinds), at_once):
                with ExitStack() as stack:
                    systems: list[_System] = []
                    for kind in kinds[start : start + at_once]:
                        console.print(f"Starting {kind if kind == STOCK else 'our rules' + kind}")
                        flags = [*self._flags, "--dllm-algorithm", *servers[kind]]
                        server = stack.enter_context(launched_server(flags, os.environ))
                        server.wait()
                        systems += self._systems(kind, server.url)
                    for index, workload in enumerate(self._workloads):
                        console.print(f"Measuring {workload}")
                        self._compare(index, systems, warm_ups)

    def report(self, output: Path, console: Console) -> None:
        results, figure = [], Figure(figsize=(8, 2.6 * len(self._measured)), layout="constrained")
        for place, (index, measured) in enumerate(self._measured.items(), 1):
            title = str(self._workloads[index])
            table = Table(title, "tokens/s", "x stock", "tokens/forward", "agrees", box=None)
            speeds = []
            for name, own in measured.items():
                totals, agreement = figures.totals(own.rounds), self._agreement(index, own)
                rivals = {STOCK, name.removesuffix(_GUESSING)} & {*measured} - {name}
                over = {x: figures.ratio(own.rounds, measured[x].rounds) for x in sorted(rivals)}
                a_forward = totals["tokens"] * self._repeats / own.forwards
                speeds.append(speed := totals["tokens_a_second"])
                share = "" if agreement is None else f"{agreement:.1%}"
                table.add_row(
                    name, f"{speed:.1f}", ratio_text(over.get(STOCK)), f"{a_forward:.2f}", share
                )
                found = {"tokens_a_second": speed, "tokens_a_forward": a_forward, "over": over}
                where = {"system": name, "workload": title, "agreement": agreement}
                results.append(where | found | {"latency": figures.latencies(own.rounds)})
            console.print(table, "")
            axes = figure.add_subplot(len(self._measured), 1, place, title=title)
            axes.barh([*measured][::-1], speeds[::-1])
            axes.set_xlabel("tokens a second")
        record = {
            "machine": machine.describe(),
            "flags": self._flags,
            "env": envs.settings_to_report(),
            "results": results,
        }
        result_files.check_unused(output)  # Another run may have finished meanwhile.
        result_files.write(output, record, figure)

    def _systems(self, kind: str, url: str) -> Iterator[_System]:
        if kind == STOCK:
            yield _System(STOCK, url, None)
        else:
            yield from (_System(rule + kind, url, rule) for rule in self._rules)

    def _compare(self, index: int, systems: list[_System], warm_ups: list[list[int]]) -> None:
        """Short turns in changing order. Stock is greedy at any temperature, so it has only 0."""
        workload, measured = self._workloads[index], self._measured[index]
        systems = [one for one in systems if one.rule or workload.temperature == 0]

        def turn(one: _System, prompts: list[list[int]], arrivals: list[float] | None) -> Turn:
            limits, load = [workload.max_new_tokens] * len(prompts), workload.concurrency
            return take_turn(
                one.url, prompts, limits, load, workload.temperature, arrivals, one.rule
            )

        for one in systems:
            measured[one.name] = _Measured([[] for _ in range(self._repeats)])
            turn(one, warm_ups[: max(8, workload.concurrency)], None)
            if one.rule and workload.temperature == 0 and index not in self._references:
                slowest = one._replace(rule=_ONE_A_STEP)
                self._references[index] = turn(slowest, workload.prompts, None).answers
        for repeat in range(self._repeats):
            for prompts in workload.batches():
                for one in systems:
                    own, before = measured[one.name], _forwards(one)
                    own.rounds[repeat].append(turn(one, prompts, workload.arrivals(repeat)))
                    own.forwards += _forwards(one) - before
                systems.reverse()

    def _agreement(self, index: int, own: _Measured) -> float | None:
        """The share of the positions that hold the token of one token a step."""
        if index not in self._references:
            return None
        answers = [answer for turn in own.rounds[0] for answer in turn.answers]
        pairs = zip(answers, self._references[index], strict=True)
        same = [ours == theirs for pair in pairs for ours, theirs in zip_longest(*pair)]
        return sum(same) / len(same)


def _forwards(system: _System) -> float:
    if system.rule:
        return sum(state_of(system.url)["lilicorr"]["forwards"].values())
    return sum(map(float, _PASSES.findall(client_of(system.url).get("/metrics").decode())))
