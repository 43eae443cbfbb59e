"""A run as a table, as JSON and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from sglang_lilicorr.bench import machine, result_files
from sglang_lilicorr.bench.measure import Run
from sglang_lilicorr.bench.systems import PLAIN, STOCK

Result = dict[str, Any]
_COLUMNS = 80


def save(run: Run, folder: Path) -> None:
    record = {
        "machine": machine.describe(),
        "servers": run.servers,
        "repeats": run.repeats,
        "warnings": run.doubts(),
        "results": [result for _, results in run.results() for result in results],
    }
    result_files.write(folder, record, _plot(run))


def show(run: Run, console: Console) -> None:
    def say(*parts: Table | str) -> None:
        console.print(*parts, width=min(console.width, _COLUMNS), markup=False)

    for workload, results in run.results():
        say(str(workload), _speeds(results, "whole", "over", "system"))
        if any(one["cut"] not in (None, one["whole"]) for one in results):
            say(_speeds(results, "cut", "cut_over", "cut at loops"))
        say(_details(results), "")
    for name, server in run.servers.items():
        say(f"{name}: {server['dtype']}, peak memory {server['peak_memory_bytes'] / 2**30:.2f} GiB")
    say(_caption())
    for doubt in run.doubts():
        say(f"Warning: {doubt}")


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, padding=(0, 1, 0, 0))


def _speeds(results: list[Result], kind: str, ratios: str, title: str) -> Table:
    table = _table(title, "tokens/s", "tokens/step", "x plain", "x stock")
    for one in results:
        speeds = f"{one[kind]['tokens_a_second']:.1f}", f"{one[kind]['tokens_a_step']:.2f}"
        table.add_row(
            one["system"], *speeds, *(ratio_text(one[ratios].get(x)) for x in (PLAIN, STOCK))
        )
    return table


def ratio_text(figure: Result | None) -> str:
    if figure is None:
        return ""
    interval = f" ({figure['low']:.2f}-{figure['high']:.2f})" if figure["low"] else ""
    return f"{figure['ratio']:.2f}{interval}"


def _details(results: list[Result]) -> Table:
    table = _table("ms, p50/p95", "first token", "between", "unlike plain", "widths, % of steps")
    for one in results:
        times = [
            "/".join(f"{1000 * one['latency'][f'{kind}_p{rank}']:.{digits}f}" for rank in (50, 95))
            for kind, digits in (("first_token", 0), ("between_tokens", 1))
        ]
        unlike, steps = one["answers_unlike_plain"], one["steps_by_width"]
        shares = {width: round(100 * count / sum(steps.values())) for width, count in steps.items()}
        widths = " ".join(f"{width}:{share}" for width, share in shares.items() if share)
        table.add_row(one["system"], *times, "" if unlike is None else str(unlike), widths)
    return table


def _caption() -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.describe().items())


def _plot(run: Run) -> Figure:
    workloads = {str(workload): results for workload, results in run.results()}
    columns = min(2, len(workloads))
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(11, 0.6 + 2.6 * rows), layout="constrained")
    for place, (title, results) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="tokens a second")
        names = [result["system"] for result in results]
        axes.barh(names, [result["whole"]["tokens_a_second"] for result in results], color="C0")
        if results[0]["cut"]:
            cut = [result["cut"]["tokens_a_second"] for result in results]
            axes.plot(cut, names, "D", color="C1", label="cut at repeats")
            axes.legend(loc="best", fontsize="small")
        axes.invert_yaxis()
    figure.supxlabel(_caption(), fontsize="x-small", wrap=True)
    return figure
