"""`lilicorr adapt`: train the served drafter on the recording, and swap it in if it is better."""

from __future__ import annotations

import shlex
import shutil
import time
from pathlib import Path

from sglang_lilicorr.checkpoint.export import lossless_dtype
from sglang_lilicorr.checkpoint.identity import affects_kv
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.rotation import fit_to
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import Unreachable
from sglang_lilicorr.training.drafter import Drafter
from sglang_lilicorr.training.loop import Trainer
from sglang_lilicorr.training.online.client import Client, Served
from sglang_lilicorr.training.online.recorded import Recording, TooFew
from sglang_lilicorr.training.online.served import (
    Stored,
    beside_a_server,
    drafter_of,
    ends_of,
    files_of,
)
from sglang_lilicorr.training.online.versions import Round, Versions
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import AdaptSettings
from sglang_lilicorr.training.shards import Entry
from sglang_lilicorr.training.state import History
from sglang_lilicorr.training.step import Stepper, learning_rate

NEW_REQUESTS = 32
"""`--watch` begins a round once so many have come since the last one began."""
_POLL_SECONDS = 5.0


def adapt(settings: AdaptSettings, client: Client, report: Report) -> None:
    adapter = _Adapter(settings, client, report)
    with adapter.versions.claimed(), beside_a_server():
        if settings.rollback:
            adapter.roll_back()
        elif not settings.watch:
            adapter.run_round(adapter.in_step())
        while settings.watch:
            try:
                adapter.run_round(adapter.in_step(), NEW_REQUESTS)
            except (Unreachable, TooFew) as error:
                report.doing(f"Waiting. {error}")
                time.sleep(_POLL_SECONDS)


class _Adapter:
    def __init__(self, settings: AdaptSettings, client: Client, report: Report) -> None:
        self._settings, self._client, self._report = settings, client, report
        self.versions = Versions(settings.output)

    def in_step(self) -> Served:
        """Make the server's drafter the last kept one, from whichever side is behind."""
        served, ledger = self._client.served(), self.versions.ledger()
        served.recording()
        if served.drafter.is_packed:
            raise LiLiCorrError(
                "The server's drafter is quantised, so no trained one can take its place. Start "
                "the server with --speculative-draft-model-quantization unquant."
            )
        ledger.notice(served.drafter.fingerprint)
        if served.drafter.fingerprint not in ledger.known:
            stored = drafter_of(served)
            ledger.kept.append(self.versions.write(*stored, lossless_dtype(stored.tensors)))
        elif served.drafter.fingerprint != ledger.kept[-1]:
            self._client.swap(self.versions.folder_of(ledger.kept[-1]))
            self._report.say("The server had an earlier drafter. It now has the last kept one.")
        self.versions.save(ledger)
        return served

    def roll_back(self) -> None:
        ledger = self.versions.ledger()
        ledger.notice(self._client.served().drafter.fingerprint)
        if len(ledger.kept) < 2:
            raise LiLiCorrError(
                f"{self.versions.path} holds no drafter from before a swap. Name the --output of "
                "the run that made the swap."
            )
        self._client.swap(self.versions.folder_of(ledger.kept[-2]))
        ledger.rolled_back.append(ledger.kept.pop())
        self.versions.save(ledger)
        trained = self.versions.folder_of(ledger.rolled_back[-1]).resolve()
        self._report.say(
            f"Rolled back: the server and {self.versions.path} now use drafter {ledger.kept[-1]}.\n"
            f"The other one is kept. To swap it in again, send {trained} to the server's "
            "/update_weights_from_disk as model_path."
        )

    def run_round(self, served: Served, least_new: int = 0) -> None:
        ledger, report = self.versions.ledger(), self._report
        base, began = ledger.kept[-1], time.time_ns()
        work = self.versions.work / f"round-{len(ledger.rounds)}-{base}"
        recording = Recording(served.recording(), report.say)
        since = ledger.rounds[-1].began_ns if ledger.rounds else 0
        if not work.exists() and (new := recording.count_since(since)) < least_new:
            raise TooFew(f"{new} of the next round's {least_new} new requests have come.")
        for other in self.versions.work.glob("round-*"):
            if other != work:
                shutil.rmtree(other)
        entries, held_out = recording.split(work / "held-out")
        self._introduce(served, entries, held_out)

        stored = Stored(*load_drafter(self.versions.folder_of(base)))
        drafter, history = self._train(served, stored, entries, held_out, work)
        before, after = history.acceptance[0][1], history.acceptance[-1][1]
        if after > before:
            report.doing("Swapping the drafter in")
            trained = {n: p for n, p in drafter.public_parameters().items() if p.requires_grad}
            dtype = lossless_dtype(stored.tensors)
            ledger.kept.append(self.versions.write(stored.config, stored.tensors | trained, dtype))
            self._client.swap(self.versions.folder_of(ledger.kept[-1]))
        pace = history.seconds / 60 / max(history.steps, 1)
        curve = [(steps * pace, accepted) for steps, accepted in history.acceptance]
        ledger.rounds.append(Round(began, len(entries), curve, after > before))
        self.versions.save(ledger)
        self.versions.plot(ledger)
        shutil.rmtree(work)
        self._conclude(before, after)

    def _train(
        self,
        served: Served,
        stored: Stored,
        entries: list[Entry],
        held_out: list[Entry],
        work: Path,
    ) -> tuple[Drafter, History]:
        settings, files = self._settings, files_of(served, self._settings.model_path)
        self._report.doing("Loading the drafter, and the target's embedding and LM head")
        config, tensors, rotation = fit_to(files, *stored)
        drafter = Drafter(config, ends_of(served, files, config), tensors, rotation)
        for name, parameter in drafter.public_parameters().items():
            parameter.requires_grad_(not affects_kv(name, config))  # Cached KV stays right.
        rate = settings.learning_rate or learning_rate(config.hidden_size, adapting=True)
        stepper = Stepper(drafter, entries, rate, seed=len(self.versions.ledger().rounds))
        trainer = Trainer(stepper, held_out, work / "state.pt", self._report)
        trainer.run(60 * settings.minutes, settings.epochs, measure_first=True)
        return drafter, trainer.history

    def _introduce(self, served: Served, entries: list[Entry], held_out: list[Entry]) -> None:
        tokens = sum(entry.length - entry.start for entry in entries)
        self._report.say(
            f"Read {len(entries):,} recorded prompts with {tokens:,} answer tokens, and "
            f"{len(held_out)} more that are held out."
        )
        for loss in served.losses():
            self._report.say(f"Since the server began, {loss}")

    def _conclude(self, before: float, after: float) -> None:
        settings, say = self._settings, self._report.say
        command = ["lilicorr", "adapt", "--server", settings.server, "--output", settings.output]
        again = shlex.join(map(str, command))
        say(f"Tokens per verify on held-out requests: {before:.3f} before, {after:.3f} after.")
        if after <= before:
            say(f"The old drafter goes on. After more traffic, run: {again}")
            return
        path = shlex.quote(str(settings.output))
        say(f"The server has the new drafter. Start it with --speculative-draft-model-path {path}")
        say(f"To go on learning: {again} --watch\nTo undo this: {again} --rollback")
