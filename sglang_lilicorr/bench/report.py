"""Shows a benchmark's results as tables and as a plot."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from sglang_lilicorr.bench import machine
from sglang_lilicorr.bench.results import DiffusionResult, ServerFacts, SpeculativeResult
from sglang_lilicorr.bench.stats import Ratio, Totals
from sglang_lilicorr.bench.systems import PLAIN, STOCK, STOCK_DIFFUSION
from sglang_lilicorr.bench.workloads import Workload

_MAX_COLUMNS = 80
_PANEL_INCHES = 2.6
"""The height of one workload's panel in a plot."""


def show_speculative(
    console: Console,
    results_by_workload: Mapping[Workload, Sequence[SpeculativeResult]],
    servers: Mapping[str, ServerFacts],
    warnings: Sequence[str],
) -> None:
    def say(*parts: Table | str) -> None:
        console.print(*parts, width=min(console.width, _MAX_COLUMNS), markup=False)

    for workload, results in results_by_workload.items():
        whole = [(result["system"], result["whole"], result["over"]) for result in results]
        say(str(workload), _speed_table("system", whole))
        if any(result["cut"] not in (None, result["whole"]) for result in results):
            cut = [(row["system"], row["cut"], row["cut_over"]) for row in results if row["cut"]]
            say(_speed_table("cut at loops", cut))
        say(_details_table(results), "")
    for name, server in servers.items():
        say(f"{name}: {server['dtype']}, peak memory {server['peak_memory_bytes'] / 2**30:.2f} GiB")
    say(_machine_caption())
    for warning in warnings:
        say(f"Warning: {warning}")


def plot_speculative(results_by_workload: Mapping[Workload, Sequence[SpeculativeResult]]) -> Figure:
    columns = min(2, len(results_by_workload))
    rows = math.ceil(len(results_by_workload) / columns)
    figure = Figure(figsize=(11, 0.6 + _PANEL_INCHES * rows), layout="constrained")
    for panel, (workload, results) in enumerate(results_by_workload.items(), 1):
        axes = figure.add_subplot(rows, columns, panel)
        axes.set(title=str(workload), xlabel="tokens a second")
        names = [result["system"] for result in results]
        axes.barh(names, [result["whole"]["tokens_a_second"] for result in results], color="C0")
        if cut_speeds := [result["cut"]["tokens_a_second"] for result in results if result["cut"]]:
            axes.plot(cut_speeds, names, "D", color="C1", label="cut at loops")
            axes.legend(loc="best", fontsize="small")
        axes.invert_yaxis()
    figure.supxlabel(_machine_caption(), fontsize="x-small", wrap=True)
    return figure


def show_diffusion(
    console: Console, results_by_workload: Mapping[Workload, Sequence[DiffusionResult]]
) -> None:
    for workload, results in results_by_workload.items():
        table = Table(str(workload), "tokens/s", "x stock", "tokens/forward", "agrees", box=None)
        for result in results:
            table.add_row(
                result["system"],
                f"{result['tokens_a_second']:.1f}",
                _ratio_text(result["over"].get(STOCK_DIFFUSION)),
                f"{result['tokens_a_forward']:.2f}",
                "" if result["agreement"] is None else f"{result['agreement']:.1%}",
            )
        console.print(table, "")


def plot_diffusion(results_by_workload: Mapping[Workload, Sequence[DiffusionResult]]) -> Figure:
    rows = len(results_by_workload)
    figure = Figure(figsize=(8, _PANEL_INCHES * rows), layout="constrained")
    for panel, (workload, results) in enumerate(results_by_workload.items(), 1):
        axes = figure.add_subplot(rows, 1, panel, title=str(workload), xlabel="tokens a second")
        names = [result["system"] for result in results]
        axes.barh(names, [result["tokens_a_second"] for result in results])
        axes.invert_yaxis()
    return figure


def _compact_table(*headers: str) -> Table:
    return Table(*headers, box=None, padding=(0, 1, 0, 0))


def _speed_table(title: str, rows: Sequence[tuple[str, Totals, Mapping[str, Ratio]]]) -> Table:
    table = _compact_table(title, "tokens/s", "tokens/step", "x plain", "x stock")
    for name, totals, speed_ups in rows:
        table.add_row(
            name,
            f"{totals['tokens_a_second']:.1f}",
            f"{totals['tokens_a_step']:.2f}",
            _ratio_text(speed_ups.get(PLAIN)),
            _ratio_text(speed_ups.get(STOCK)),
        )
    return table


def _details_table(results: Sequence[SpeculativeResult]) -> Table:
    table = _compact_table(
        "ms, p50/p95", "first token", "between", "unlike plain", "widths, % of steps"
    )
    for result in results:
        unlike_plain = result["answers_unlike_plain"]
        table.add_row(
            result["system"],
            _latency_text(result["latency"], "first_token", decimals=0),
            _latency_text(result["latency"], "between_tokens", decimals=1),
            "" if unlike_plain is None else str(unlike_plain),
            _widths_text(result["steps_by_width"]),
        )
    return table


def _ratio_text(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    interval = f" ({ratio['low']:.2f}-{ratio['high']:.2f})" if ratio["low"] else ""
    return f"{ratio['ratio']:.2f}{interval}"


def _latency_text(latency: Mapping[str, float], kind: str, decimals: int) -> str:
    milliseconds = [1000 * latency[f"{kind}_p{percentile}"] for percentile in (50, 95)]
    return "/".join(f"{value:.{decimals}f}" for value in milliseconds)


def _widths_text(steps_by_width: Mapping[str, int]) -> str:
    total = sum(steps_by_width.values())
    percents = {width: round(100 * steps / total) for width, steps in steps_by_width.items()}
    return " ".join(f"{width}:{percent}" for width, percent in percents.items() if percent)


def _machine_caption() -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.describe().items())
