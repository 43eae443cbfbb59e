"""A run as a table, as JSON and as a plot."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.cli.bench import machine
from sglang_lilicorr.cli.bench.measure import Run
from sglang_lilicorr.cli.bench.systems import PLAIN

Result = dict[str, Any]
_COLUMNS = ("tokens/s", "x plain", "tokens/step", "cut: tokens/s", "x plain", "tokens/step")


def save(run: Run, folder: Path) -> None:
    record = {"machine": machine.describe(), "servers": run.servers, "results": run.results}
    with replacing(folder / "results.json") as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")
    with replacing(folder / "results.png") as scratch:
        _plot(run, scratch)


def show(run: Run, console: Console) -> None:
    for title, results in _by_workload(run).items():
        table = Table("system", *_COLUMNS, "unlike plain", title=Text(title), box=None)
        plain = next((result for result in results if result["system"] == PLAIN), {})
        for result in results:
            cells = [c for kind in ("whole", "cut") for c in _cells(result[kind], plain.get(kind))]
            unlike = result["answers_unlike_plain"]
            table.add_row(result["system"], *cells, "" if unlike is None else str(unlike))
        console.print(table, "")
    for name, server in run.servers.items():
        console.print(f"{name}: peak memory {server['peak_memory_bytes'] / 2**30:.2f} GiB")
    if any(server["device"] != "cuda" for server in run.servers.values()):
        console.print("Stock DFLASH cannot sample without CUDA, so it has only temperature 0.")
    console.print(_caption(), markup=False)


def _cells(totals: Result | None, plain: Result | None) -> tuple[str, str, str]:
    if totals is None:
        return "", "", ""
    speed = totals["tokens_a_second"]
    ratio = f"{speed / plain['tokens_a_second']:.2f}" if plain else ""
    return f"{speed:.1f}", ratio, f"{totals['tokens_a_step']:.2f}"


def _by_workload(run: Run) -> dict[str, list[Result]]:
    workloads = defaultdict(list)
    for result in run.results:
        title = "{group}, concurrency {concurrency}, temperature {temperature:g}".format(**result)
        workloads[title].append(result)
    return workloads


def _caption() -> str:
    return "; ".join(f"{name} {value}" for name, value in machine.describe().items())


def _plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = _by_workload(run)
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
    figure.savefig(path, format="png", dpi=90)
