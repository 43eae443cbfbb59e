"""A recording as training data. The server goes on adding files to it, and deleting old ones."""

from __future__ import annotations

import heapq
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.recording.format import REQUESTS, Name, check_readable, expand
from sglang_lilicorr.training.batches import HELD_OUT_PROMPTS
from sglang_lilicorr.training.shards import Entry

MOST_REQUESTS = 50_000
"""The newest so many are used."""
HELD_OUT_SHARE, LEAST_HELD_OUT = 10, 2
T = TypeVar("T")


class TooFew(LiLiCorrError):
    """More traffic mends it."""


@dataclass(frozen=True, slots=True)
class Recorded(Entry):
    recording: Recording

    def read(self) -> Answer:
        return self.recording.read(self, _answer)

    def teacher(self) -> tuple[Tensor, Tensor]:
        return self.recording.read(self, _teacher)


class Recording:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        check_readable(folder)
        self._folder, self._say = folder / REQUESTS, say
        self._damaged: set[Path] = set()
        self._present: list[Entry] = []

    def count_since(self, time_ns: int) -> int:
        return sum(name.time_ns > time_ns for name in self._names(self._folder))

    def split(self, keep: Path) -> tuple[list[Entry], list[Entry]]:
        """Training and held-out requests. The latter are copied to `keep`, unless it exists.

        A prompt's hash decides, so that no later round trains on one that was held out.
        """
        entries = self._entries(self._folder)
        training = [entry for entry in entries if entry.key % HELD_OUT_SHARE]
        held_out = {entry.key: entry for entry in entries if not entry.key % HELD_OUT_SHARE}
        if not training or (len(held_out) < LEAST_HELD_OUT and not keep.exists()):
            raise TooFew(
                f"The recording has {len(entries)} requests with an answer. One prompt in "
                f"{HELD_OUT_SHARE} is held out, and {LEAST_HELD_OUT} must be: send the server "
                "fifty different ones or more."
            )
        if not keep.exists():
            (scratch := keep.with_suffix(".partial")).mkdir(0o700, parents=True, exist_ok=True)
            newest = sorted(held_out.values(), key=lambda entry: entry.path)[-HELD_OUT_PROMPTS:]
            for entry in newest:
                with suppress(FileNotFoundError):
                    shutil.copy(entry.path, scratch)
            scratch.rename(keep)
        whole = [entry for entry in self._entries(keep) if self._try(entry, _teacher) is not None]
        if not whole:
            raise LiLiCorrError(f"No held-out request in {keep} can be read. Delete that folder.")
        return training, whole

    def read(self, entry: Entry, reader: Callable[[Path], T]) -> T:
        """Another request stands in for one that is gone."""
        while (found := self._try(entry, reader)) is None:
            if not self._present or entry in self._present:
                self._present = [x for x in self._entries(self._folder) if x.key % HELD_OUT_SHARE]
            if not self._present:
                raise TooFew(f"{self._folder} has been emptied. Send the server more requests.")
            entry = self._present[entry.key % len(self._present)]
        return found

    def _try(self, entry: Entry, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(entry.path)
        except (OSError, SafetensorError) as error:
            if entry.path.exists() and entry.path not in self._damaged:
                self._damaged.add(entry.path)
                self._say(f"{entry.path} is damaged ({error}), and is left out.")
            return None

    def _entries(self, folder: Path) -> list[Entry]:
        """Oldest first."""
        newest = heapq.nlargest(MOST_REQUESTS, self._names(folder))
        whole = (x for x in reversed(newest) if folder / str(x) not in self._damaged)
        return [Recorded(folder / str(x), 0, x.length, x.start, x.key, self) for x in whole]

    @staticmethod
    def _names(folder: Path) -> Iterator[Name]:
        """Of the requests that have a token to draft."""
        with suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                if (name := Name.parse(file.name)) and name.length - name.start >= 2:
                    yield name


def _teacher(path: Path) -> tuple[Tensor, Tensor]:
    with safe_open(path, "pt") as file:
        return file.get_tensor("top_ids"), file.get_tensor("top_log_probs")


def _answer(path: Path) -> Answer:
    top_ids, top_log_probs = _teacher(path)
    with safe_open(path, "pt") as file:
        tokens, positions = (file.get_tensor(name).long() for name in ("tokens", "positions"))
        aux_hidden = expand(file.get_tensor("aux_hidden"), file.get_tensor("scales"))
    start = len(tokens) - len(top_ids)
    top_ids, top_log_probs = (F.pad(x, (0, 0, start, 0)) for x in (top_ids, top_log_probs))
    return Answer(tokens, start, aux_hidden, top_ids, top_log_probs, positions)
