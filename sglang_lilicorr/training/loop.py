"""The training stage: steps until the budget is spent, measuring and saving on the way."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import PartialState

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.answers import SAVE_SECONDS
from sglang_lilicorr.training.evaluate import replay
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.shards import Entry
from sglang_lilicorr.training.state import History, load_state, save_state
from sglang_lilicorr.training.step import Stepper

MEASUREMENTS = 6
_STEPPING_PER_SAVING = 5  # A large drafter's state takes long to write.
_STEPPING_PER_MEASURING = 20  # On a CPU, a measurement runs the whole LM head and steps do not.
_QUICK_SECONDS = 5.0


class Trainer:
    def __init__(
        self, stepper: Stepper, held_out: Sequence[Entry], state_path: Path, report: Report
    ) -> None:
        self._stepper, self._held_out, self._path = stepper, held_out, state_path
        self._report, self._group = report, PartialState()
        self.history, self._measure_at = History(), 0.0
        if state_path.exists():
            self.history, weights, optimizer = load_state(state_path)
            stepper.drafter.load_state_dict(weights)
            stepper.load_optimizer_state(optimizer)
            report.say(f"Resuming from step {self.history.steps}.")
        self._clocks = (time.monotonic(), time.process_time())

    def run(self, seconds: float, epochs: float, measure_first: bool) -> None:
        history, stepper = self.history, self._stepper
        samples = epochs * stepper.samples.per_epoch
        if measure_first and not history.acceptance:
            self._measure()
            self._tick(counts=False)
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
                mark = int(progress * MEASUREMENTS)
                progress = max(history.seconds / seconds, history.samples / samples)
                update(progress, f"step {history.steps}, loss {loss:.3f}")
                due = int(progress * MEASUREMENTS) > mark and history.seconds >= self._measure_at
                if measuring := progress >= 1 or due:
                    self._measure()
                if measuring or history.seconds > save_at:
                    pause = max(SAVE_SECONDS, _STEPPING_PER_SAVING * self._save())
                    save_at = history.seconds + pause
        if not history.acceptance or history.acceptance[-1][0] != history.steps:
            self._measure()  # The budget was lowered to less than what was already spent.

    def _tick(self, counts: bool = True) -> None:
        """Advance the clocks, to the same values in every process."""
        (wall, cpu), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        wall, cpu = self._sum(self._clocks[0] - wall, self._clocks[1] - cpu)
        self.history.seconds += counts * wall / self._group.num_processes
        self.history.cpu_seconds += cpu

    def _measure(self) -> None:
        world, start = self._group.num_processes, time.monotonic()
        mine = self._held_out[self._group.process_index :: world]
        self._report.doing("Measuring on held-out answers")
        counts = replay(self._stepper.drafter, (entry.read() for entry in mine))
        tokens, verifies, seconds = self._sum(*counts, (time.monotonic() - start) / world)
        if seconds > _QUICK_SECONDS:
            self._measure_at = self.history.seconds + _STEPPING_PER_MEASURING * seconds
        steps, accepted = self.history.steps, tokens / verifies
        self.history.acceptance.append((steps, accepted))
        self._report.say(f"Step {steps}: {accepted:.3f} tokens per verify on held-out answers.")

    def _save(self) -> float:
        """Returns the seconds that it took."""
        self._tick()
        start, optimizer = self.history.seconds, self._stepper.optimizer_state()
        if self._group.is_main_process:
            save_state(self._path, self.history, self._stepper.drafter.state_dict(), optimizer)
        self._group.wait_for_everyone()
        self._tick()
        return self.history.seconds - start

    def _sum(self, *values: float) -> list[float]:
        total = torch.tensor(values, dtype=torch.float32, device=self._group.device)
        if self._group.num_processes > 1:
            dist.all_reduce(total)
        return total.tolist()
