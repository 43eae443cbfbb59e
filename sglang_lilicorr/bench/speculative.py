"""The benchmark of an autoregressive model: plain decoding, stock DFLASH and LILICORR."""

import math
from collections import Counter

from matplotlib.figure import Figure
from rich.console import Console

from sglang_lilicorr import envs
from sglang_lilicorr.bench import machine, report, stats
from sglang_lilicorr.bench.load import client_of
from sglang_lilicorr.bench.measure import Benchmark, Plan, RunningSystem
from sglang_lilicorr.bench.results import ServerFacts, SpeculativeResult
from sglang_lilicorr.bench.systems import OURS, PLAIN, STOCK, System
from sglang_lilicorr.bench.workloads import Workload

_MAX_WARM_UP_TOKENS = 48
_MIN_WARM_UP_REQUESTS = 3
_MIN_PROMPTS = 8
"""A result from fewer prompts gets a warning."""
_MAX_INTERVAL = 1.25
"""A speed-up gets a warning if the ends of its interval are more than this factor apart."""


class SpeculativeBenchmark(Benchmark):
    """Compares speculative decoding with plain decoding, in speed and in the answers."""

    def __init__(self, plan: Plan, console: Console) -> None:
        super().__init__(plan, console)
        self.servers: dict[str, ServerFacts] = {}
        self._warnings: list[str] = []
        self._resolved_dtype: str | None = None

    def warn(self, text: str) -> None:
        """Print a warning now, and repeat it with the results."""
        self._warnings.append(text)
        self._console.print(f"Warning: {text}")

    def show(self) -> None:
        report.show_speculative(self._console, self._results(), self.servers, self._all_warnings())

    def _record(self) -> dict[str, object]:
        return {
            "servers": self.servers,
            "repeats": self._plan.repeats,
            "warnings": self._all_warnings(),
            "results": [result for results in self._results().values() for result in results],
        }

    def _plot(self) -> Figure:
        return report.plot_speculative(self._results())

    def _after_start(self, running: RunningSystem) -> None:
        system = running.system
        state = client_of(running.url).scheduler_state()
        self.servers[system.name] = {
            "args": [*self._plan.flags, *system.args],
            "env": envs.settings_to_report() | dict(system.env),
            "device": state["device"],
            "dtype": state["dtype"],
        }
        # SGLang reports only its flag, which may be "auto". Our server reports the actual dtype,
        # and the others resolve the flag in the same way.
        self._resolved_dtype = state.get("lilicorr", {}).get("dtype", self._resolved_dtype)
        for facts in self.servers.values():
            facts["dtype"] = self._resolved_dtype or facts["dtype"]

    def _before_stop(self, running: RunningSystem) -> None:
        facts = self.servers[running.system.name]
        facts["peak_memory_bytes"] = machine.peak_memory(running.pid, facts["device"])
        facts["lilicorr"] = client_of(running.url).scheduler_state().get("lilicorr")

    def _takes_part(self, system: System, workload: Workload) -> bool:
        if not system.is_ablation:
            return True
        if workload.request_rate:
            return False
        lowest = min(other.concurrency for other in self._plan.workloads if not other.request_rate)
        return workload.concurrency == lowest

    def _warm_up(self, running: RunningSystem, workload: Workload) -> None:
        """A server is warmed up once for each concurrency and temperature."""
        first_of_its_kind = next(
            other
            for other in self._plan.workloads
            if other.concurrency == workload.concurrency
            and other.temperature == workload.temperature
        )
        if workload is not first_of_its_kind:
            return
        spare = self._plan.warm_up_prompts
        count = max(_MIN_WARM_UP_REQUESTS, workload.concurrency)
        prompts = [spare[index % len(spare)] for index in range(count)]
        # The answers end at different times, so the batch passes through every smaller size.
        longest = min(_MAX_WARM_UP_TOKENS, workload.max_new_tokens)
        limits = [max(2, longest - index * longest // count) for index in range(count)]
        running.take_turn(workload, prompts, limits)

    def _cuts_loops(self, workload: Workload) -> bool:
        """A small model's greedy answers often loop, which flatters context lookup."""
        return workload.temperature == 0 and not workload.request_rate

    def _read_counters(self, running: RunningSystem) -> Counter[str]:
        """The number of steps at each width. Only our servers count them."""
        state = client_of(running.url).scheduler_state()
        return Counter(state.get("lilicorr", {}).get("steps"))

    def _results(self) -> dict[Workload, list[SpeculativeResult]]:
        return {
            workload: [self._result(workload, name) for name in measurements]
            for workload, measurements in self._measurements.items()
        }

    def _result(self, workload: Workload, name: str) -> SpeculativeResult:
        measurements = self._measurements[workload]
        measured = measurements[name]
        baselines = {
            baseline: measurements[baseline]
            for baseline in (PLAIN, STOCK)
            if baseline in measurements and name not in (baseline, PLAIN)
        }
        over = {key: stats.ratio(measured.whole, other.whole) for key, other in baselines.items()}

        cut = None
        cut_over = {}
        if self._cuts_loops(workload):
            cut = stats.totals(measured.cut)
            for key, other in baselines.items():
                cut_over[key] = stats.ratio(measured.cut, other.cut)

        unlike_plain = None
        if PLAIN in measurements and workload.temperature == 0:
            pairs = zip(measured.answers, measurements[PLAIN].answers, strict=True)
            unlike_plain = sum(answer != plain_answer for answer, plain_answer in pairs)

        widths = sorted(measured.counts, key=int)
        return {
            "system": name,
            "group": workload.group,
            "concurrency": workload.concurrency,
            "request_rate": workload.request_rate,
            "temperature": workload.temperature,
            "prompts": len(workload.prompts),
            "whole": stats.totals(measured.whole),
            "cut": cut,
            "over": over,
            "cut_over": cut_over,
            "latency": stats.latencies(measured.whole),
            "steps_by_width": {width: measured.counts[width] for width in widths},
            "answers_unlike_plain": unlike_plain,
        }

    def _all_warnings(self) -> list[str]:
        """The reasons why the results may mislead."""
        return self._warnings + [
            f"Too small a sample for {workload}. Raise --samples or --repeats."
            for workload, results in self._results().items()
            if len(workload.prompts) < _MIN_PROMPTS or _interval_factor(results) > _MAX_INTERVAL
        ]


def _interval_factor(results: list[SpeculativeResult]) -> float:
    """The upper end over the lower end of the interval of LILICORR's speed-up over plain."""
    for result in results:
        if result["system"] == OURS and (ratio := result["over"].get(PLAIN)):
            return ratio["high"] / ratio["low"] if ratio["low"] and ratio["high"] else math.inf
    return 1
