"""Reports a run's progress, as a bar on a terminal and as plain lines in a log."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

Update = Callable[[float, str], None]
LONGEST_SILENCE = 7.0
"""After so many seconds without output, the current stage is printed."""
_SHOWN = 600
"""The most characters of a prompt that are shown."""


class Report:
    """Prints for a long command. This module imports little, so it works while torch loads."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._stage = "Starting"
        self._has_bar = False
        self._began = time.monotonic()
        self._last_output = self._began

    @property
    def is_terminal(self) -> bool:
        return self._console.file.isatty()

    def say(self, text: str) -> None:
        self._last_output = time.monotonic()
        self._console.print(text)

    def doing(self, stage: str) -> None:
        """Name the current stage, which `talking` prints during a silence."""
        self._stage = stage

    def show_prompt(self, text: str) -> None:
        if len(text) > _SHOWN:
            text = f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
        # `repr` keeps a prompt's control characters from acting on the terminal.
        self.say(f"One prompt as the model sees it: {text!r}")

    @contextmanager
    def talking(self) -> Iterator[Report]:
        """Within this context, a thread ends every long silence by printing the stage."""
        done = threading.Event()

        def talk() -> None:
            while not done.wait(LONGEST_SILENCE / 20):
                if not self._has_bar and time.monotonic() - self._last_output > LONGEST_SILENCE:
                    self.say(f"{self._stage} ({time.monotonic() - self._began:.0f} s)")

        threading.Thread(target=talk, daemon=True).start()
        try:
            yield self
        finally:
            done.set()

    @contextmanager
    def bar(self, title: str) -> Iterator[Update]:
        """Show a progress bar. The function that is yielded takes the share done and a note."""
        self._stage = title
        self._has_bar = self._console.is_terminal
        note = TextColumn("{task.fields[note]}")
        columns = (*Progress.get_default_columns(), TimeElapsedColumn(), note)
        with Progress(*columns, console=self._console, disable=not self._has_bar) as progress:
            task = progress.add_task(title, total=1.0, note="")

            def update(done: float, note: str) -> None:
                progress.update(task, completed=done, note=note)
                self._stage = f"{title}: {min(done, 1):.0%}, {note}"

            try:
                yield update
            finally:
                self._has_bar = False
