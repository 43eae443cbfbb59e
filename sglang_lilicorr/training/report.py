"""What the user sees: a progress bar on a terminal, plain lines in a log, and a plot."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress, TextColumn

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.training.state import History

Update = Callable[[float, str], None]
_LOG_SECONDS = 60.0


class Report:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def bar(self, title: str) -> Iterator[Update]:
        """Yields a function that takes the share done and a note."""
        live, logged = self._console.is_terminal, time.monotonic()
        columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}"))
        with Progress(*columns, console=self._console, disable=not live) as progress:
            task = progress.add_task(title, total=1.0, note="")

            def update(done: float, note: str) -> None:
                nonlocal logged
                progress.update(task, completed=done, note=note)
                if not live and time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    self.say(f"{title}: {min(done, 1):.0%}, {note}")

            yield update


def plot(history: History, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, acceptance = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    span = 8 * (history.steps // 800 + 1)  # Whole cycles of short and full blocks.
    ends = range(min(span, history.steps), history.steps + 1, span)
    chunks = [history.losses[max(0, end - span) : end] for end in ends]
    loss.plot(ends, [sum(chunk) / len(chunk) for chunk in chunks])
    loss.set(title="Training loss", xlabel="step", yscale="log")
    acceptance.plot(*zip(*history.acceptance, strict=True), marker="o")
    acceptance.set(title="Held-out tokens per verify (greedy chain)", xlabel="step")
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)
