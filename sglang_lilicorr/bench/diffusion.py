"""The benchmark of a diffusion model: stock SGLang, and our rules with and without lookahead."""

import re
from collections import Counter
from dataclasses import replace
from itertools import zip_longest

from matplotlib.figure import Figure
from rich.console import Console

from sglang_lilicorr import envs
from sglang_lilicorr.bench import report, stats
from sglang_lilicorr.bench.load import client_of
from sglang_lilicorr.bench.measure import Benchmark, Measurement, Plan, RunningSystem
from sglang_lilicorr.bench.results import DiffusionResult
from sglang_lilicorr.bench.systems import STOCK_DIFFUSION, System
from sglang_lilicorr.bench.workloads import Workload

_REFERENCE_RULE = "top_k"
"""With its default options, this rule unmasks one token a step."""
_WARM_UP_REQUESTS = 8
_FORWARDS_METRIC = re.compile(r"^sglang:cuda_graph_passes_total\{.*\} (\S+)$", re.MULTILINE)
"""This metric counts forwards with and without a CUDA graph, on separate lines."""


class DiffusionBenchmark(Benchmark):
    """Compares unmasking rules in speed, and in how far they stray from one token a step."""

    def __init__(self, plan: Plan, console: Console) -> None:
        # By default stock SGLang runs one request at a time. It counts forwards only as a metric.
        max_requests = max(workload.concurrency for workload in plan.workloads)
        flags = ["--max-running-requests", str(max_requests), "--enable-metrics", *plan.flags]
        super().__init__(replace(plan, flags=flags), console)
        self._rules: dict[str, str | None] = {}
        """The rule of each system, by the system's name."""
        self._reference_answers: dict[Workload, list[list[int]]] = {}

    def show(self) -> None:
        report.show_diffusion(self._console, self._results())

    def _record(self) -> dict[str, object]:
        return {
            "flags": self._plan.flags,
            "env": envs.settings_to_report(),
            "results": [result for results in self._results().values() for result in results],
        }

    def _plot(self) -> Figure:
        return report.plot_diffusion(self._results())

    def _after_start(self, running: RunningSystem) -> None:
        self._rules[running.system.name] = running.system.rule

    def _takes_part(self, system: System, workload: Workload) -> bool:
        """Stock SGLang decodes greedily at any temperature, so it is measured only at 0."""
        return system.rule is not None or workload.temperature == 0

    def _warm_up(self, running: RunningSystem, workload: Workload) -> None:
        """The first of our servers to reach a greedy workload also writes its reference answers."""
        count = max(_WARM_UP_REQUESTS, workload.concurrency)
        running.take_turn(workload, self._plan.warm_up_prompts[:count])
        needs_reference = workload.temperature == 0 and workload not in self._reference_answers
        if needs_reference and running.system.rule:
            reference = running._replace(system=replace(running.system, rule=_REFERENCE_RULE))
            turn = reference.take_turn(workload, workload.prompts)
            self._reference_answers[workload] = turn.answers

    def _read_counters(self, running: RunningSystem) -> Counter[str]:
        client = client_of(running.url)
        if running.system.rule:
            forwards = sum(client.scheduler_state()["lilicorr"]["forwards"].values())
        else:
            forwards = sum(map(float, _FORWARDS_METRIC.findall(client.get("/metrics").decode())))
        return Counter(forwards=round(forwards))

    def _results(self) -> dict[Workload, list[DiffusionResult]]:
        return {
            workload: [self._result(workload, name) for name in measurements]
            for workload, measurements in self._measurements.items()
        }

    def _result(self, workload: Workload, name: str) -> DiffusionResult:
        measurements = self._measurements[workload]
        measured = measurements[name]
        totals = stats.totals(measured.whole)
        # A system without lookahead is named after its rule, and is a baseline for the one with.
        baselines = [
            other
            for other in sorted(measurements)
            if other != name and other in (STOCK_DIFFUSION, self._rules[name])
        ]
        return {
            "system": name,
            "workload": str(workload),
            "agreement": self._agreement(workload, measured),
            "tokens_a_second": totals["tokens_a_second"],
            "tokens_a_forward": totals["tokens"] * self._plan.repeats / measured.counts["forwards"],
            "over": {
                other: stats.ratio(measured.whole, measurements[other].whole) for other in baselines
            },
            "latency": stats.latencies(measured.whole),
        }

    def _agreement(self, workload: Workload, measured: Measurement) -> float | None:
        """The share of the answers' positions that hold the same token as the reference answers."""
        if workload not in self._reference_answers:
            return None
        matches = [
            token == expected
            for answers in zip(measured.answers, self._reference_answers[workload], strict=True)
            for token, expected in zip_longest(*answers)
        ]
        return sum(matches) / len(matches)
