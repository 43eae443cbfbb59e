"""`adapt`'s output folder: the drafters that it has kept, and what each round measured."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from matplotlib.figure import Figure
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.identity import fingerprint
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.training.marked import MarkedFolder

FORMAT = 1
KEPT = 5
"""The latest so many drafters stay on disk, and the first."""


class Round(msgspec.Struct):
    began_ns: int
    requests: int
    acceptance: list[tuple[float, float]]
    """Minutes of training, and the held-out tokens per verify after them."""
    is_kept: bool


class Ledger(msgspec.Struct):
    kept: list[str] = []
    """Fingerprints, oldest first. The server should have the last."""
    known: list[str] = []
    """All that were ever kept."""
    rounds: list[Round] = []
    rolled_back: list[str] = []
    """Those that `--rollback` took from the server. They stay on disk."""

    def notice(self, served: str) -> None:
        """Keep the server's drafter if it is one that was rolled back and then swapped in again."""
        if served in self.rolled_back:
            self.rolled_back.remove(served)
            if served != self.kept[-1]:
                self.kept.append(served)


class Versions(MarkedFolder):
    """The folder itself is the last kept drafter, through links."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "adapt", "lilicorr-adapt.json", FORMAT)

    def _prepare(self) -> None:
        """A drafter that has trained on users' text may hold some of it, so all is private."""
        super()._prepare()
        self.path.chmod(0o700)

    def ledger(self) -> Ledger:
        return msgspec.convert(self._read_marker(), Ledger)

    def folder_of(self, name: str) -> Path:
        return self.path / "drafters" / name

    def write(self, config: DrafterConfig, tensors: Mapping[str, Tensor], dtype: str) -> str:
        """Return its fingerprint. It is not kept until a ledger names it."""
        shutil.rmtree(scratch := self.staging, ignore_errors=True)
        export_drafter(scratch, config, tensors, dtype)
        for file in scratch.iterdir():
            file.chmod(0o600)
        folder = self.folder_of(name := fingerprint(load_drafter(scratch)[1]))
        folder.parent.mkdir(exist_ok=True)
        if not folder.exists():
            scratch.rename(folder)
        return name

    def save(self, ledger: Ledger) -> None:
        ledger.known += [name for name in ledger.kept if name not in ledger.known]
        ledger.kept = ledger.kept[:1] + ledger.kept[1:][-KEPT:]
        self._write_marker(msgspec.to_builtins(ledger))
        last = self.folder_of(ledger.kept[-1])
        self._link("current", last.relative_to(self.path))
        for file in last.iterdir():
            self._link(file.name, Path("current", file.name))
        for folder in last.parent.iterdir():
            if folder.name not in ledger.kept + ledger.rolled_back:
                # Moved away first, so that a kill leaves no part of a drafter under its name.
                shutil.rmtree(folder.rename(self.work / f"{folder.name}.partial"))

    def plot(self, ledger: Ledger) -> None:
        figure, spent = Figure(figsize=(7, 3.6), layout="constrained"), 0.0
        axes = figure.add_subplot()
        for one in ledger.rounds:
            minutes, accepted = zip(*one.acceptance, strict=True)
            style = "o-" if one.is_kept else "x:"
            axes.plot([spent + x for x in minutes], accepted, style, color="tab:blue")
            spent += minutes[-1]
        title = "Held-out tokens per verify (greedy chain); dotted rounds were not kept"
        axes.set(title=title, xlabel="minutes of training")
        with replacing(self.path / "acceptance.png") as scratch:
            figure.savefig(scratch, format="png", dpi=120)

    def _link(self, name: str, target: Path) -> None:
        (scratch := self.work / "link").unlink(missing_ok=True)
        scratch.symlink_to(target)
        scratch.replace(self.path / name)
