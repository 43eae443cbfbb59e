"""What the user sees: a progress bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

Update = Callable[[float, str], None]
LONGEST_SILENCE = 7.0
_SHOWN = 600


class Report:
    """It imports little, so that it can speak while torch loads."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._stage, self._has_bar = "Starting", False
        self._began = self._spoke = time.monotonic()

    @property
    def is_terminal(self) -> bool:
        return self._console.file.isatty()

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        self._console.print(text)

    def doing(self, stage: str) -> None:
        """What `talking` says if nothing else does."""
        self._stage = stage

    def show_prompt(self, text: str) -> None:
        if len(text) > _SHOWN:
            text = f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
        self.say(f"One prompt as the model sees it: {text!r}")  # No control character acts.

    @contextmanager
    def talking(self) -> Iterator[Report]:
        done = threading.Event()

        def talk() -> None:
            while not done.wait(LONGEST_SILENCE / 20):
                if not self._has_bar and time.monotonic() - self._spoke > LONGEST_SILENCE:
                    self.say(f"{self._stage} ({time.monotonic() - self._began:.0f} s)")

        threading.Thread(target=talk, daemon=True).start()
        try:
            yield self
        finally:
            done.set()

    @contextmanager
    def bar(self, title: str) -> Iterator[Update]:
        """Yields a function that takes the share done and a note."""
        self._stage, self._has_bar = title, self._console.is_terminal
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
