"""The training stage takes steps until the budget is spent, and measures and saves on the way."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path

from accelerate import PartialState

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.answers import SAVE_SECONDS
from sglang_lilicorr.training.compiled import compile_if_it_pays
from sglang_lilicorr.training.evaluate import replay
from sglang_lilicorr.training.processes import share_of, sum_over_processes
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.shards import Entry
from sglang_lilicorr.training.state import History, load_state, save_state
from sglang_lilicorr.training.step import Stepper

MEASUREMENTS = 6
"""How often a run measures acceptance, unless that would take too much of its time."""
_STEPPING_PER_SAVING = 5
"""Steps get at least this many times a save's seconds. A large state takes long to write."""
_STEPPING_PER_MEASURING = 20
"""The same for a measurement, which is slow on a CPU because it runs the whole LM head."""
_QUICK_SECONDS = 5.0
"""A measurement that takes less than this never delays the next one."""


class Trainer:
    """Runs the training stage, from the saved state if there is one."""

    def __init__(
        self,
        stepper: Stepper,
        held_out: Sequence[Entry],
        state_path: Path,
        report: Report,
        measures_start: bool,
    ) -> None:
        """With `measures_start`, the weights from before the first step are measured too."""
        self._stepper = stepper
        self._held_out = held_out
        self._path = state_path
        self._report = report
        self._group = PartialState()
        self._measure_at = 0.0
        """After a slow measurement, the training seconds before which no other may begin."""
        saved = load_state(state_path) if state_path.exists() else None
        self.history = history = saved[0] if saved else History()
        # A run that has gained answers holds out other prompts, so both its ends are measured anew.
        keys = [entry.key for entry in held_out]
        if keys != history.held_out_keys:
            history.held_out_keys = keys
            history.acceptance = [
                pair for pair in history.acceptance if 0 < pair[0] < history.steps
            ]
            if measures_start:
                history.acceptance.insert(0, self._measurement(steps=0))
        if saved:
            _, weights, optimizer = saved
            stepper.drafter.load_state_dict(weights)
            stepper.load_optimizer_state(optimizer)
            report.say(f"Resuming from step {history.steps}.")
        history.rate_scales = stepper.scale_rates(history.rate_scales)
        self._wall_clock = time.monotonic()
        self._cpu_clock = time.process_time()

    def run(self, seconds: float, epochs: float) -> None:
        """Train until either `seconds` or `epochs` is used up, counting earlier runs' share."""
        history = self.history
        stepper = self._stepper
        samples = epochs * stepper.samples.per_epoch
        steps_left = (samples - history.samples) / stepper.samples_per_step
        if compile_if_it_pays(stepper.drafter, seconds - history.seconds, steps_left):
            self._report.say("The first steps compile the drafter, which takes a few minutes.")
        progress = max(history.seconds / seconds, history.samples / samples)
        save_at = history.seconds + SAVE_SECONDS
        with self._report.bar("Training") as update:
            while progress < 1:
                loss = stepper.step(history.steps, history.samples, progress)
                if not math.isfinite(loss):
                    raise LiLiCorrError(
                        f"The loss is {loss} at step {history.steps + 1}. The last saved state is "
                        "intact: run the command again with a lower --learning-rate."
                    )
                history.losses.append(loss)
                history.samples += stepper.samples_per_step
                self._tick()
                # The budget has `MEASUREMENTS` equal parts, and a measurement ends each.
                part_before = int(progress * MEASUREMENTS)
                progress = max(history.seconds / seconds, history.samples / samples)
                update(progress, f"step {history.steps}, loss {loss:.3f}")
                has_ended_part = int(progress * MEASUREMENTS) > part_before
                is_due = progress >= 1 or (has_ended_part and history.seconds >= self._measure_at)
                if is_due:
                    history.acceptance.append(self._measurement(history.steps))
                if is_due or history.seconds > save_at:
                    pause = max(SAVE_SECONDS, _STEPPING_PER_SAVING * self._save())
                    save_at = history.seconds + pause
        # A resumed run takes no step if its budget was lowered below what it had already spent.
        if not history.acceptance or history.acceptance[-1][0] != history.steps:
            history.acceptance.append(self._measurement(history.steps))

    def _tick(self) -> None:
        """Add the CPU time and the wall time since the last tick to the history.

        Every process gets the same values, so all of them stop at the same step.
        """
        wall_before = self._wall_clock
        cpu_before = self._cpu_clock
        self._wall_clock = time.monotonic()
        self._cpu_clock = time.process_time()
        wall, cpu = sum_over_processes(self._wall_clock - wall_before, self._cpu_clock - cpu_before)
        self.history.seconds += wall / self._group.num_processes
        self.history.cpu_seconds += cpu

    def _measurement(self, steps: int) -> tuple[int, float]:
        """Return `steps` with the held-out tokens per verify. Each process replays a share."""
        world = self._group.num_processes
        start = time.monotonic()
        self._report.doing("Measuring on held-out answers")
        with self._stepper.measuring():
            answers = (entry.read() for entry in share_of(self._held_out))
            counts = replay(self._stepper.drafter, answers)
        tokens, verifies, seconds = sum_over_processes(*counts, (time.monotonic() - start) / world)
        if seconds > _QUICK_SECONDS:
            self._measure_at = self.history.seconds + _STEPPING_PER_MEASURING * seconds
        accepted = tokens / verifies
        self._report.say(f"Step {steps}: {accepted:.3f} tokens per verify on held-out answers.")
        return steps, accepted

    def _save(self) -> float:
        """Save the state, and return the seconds that this took."""
        self._tick()
        start = self.history.seconds
        optimizer = self._stepper.optimizer_state()
        if self._group.is_main_process:
            save_state(self._path, self.history, self._stepper.drafter.state_dict(), optimizer)
        self._group.wait_for_everyone()
        self._tick()
        return self.history.seconds - start
