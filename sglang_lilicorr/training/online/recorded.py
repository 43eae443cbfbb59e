"""Reads a recording as training data, while the server adds files to it and deletes old ones."""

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

_MAX_REQUESTS = 50_000
"""Only this many of the newest requests are used."""
_HOLD_OUT_ONE_IN = 10
_MIN_HELD_OUT = 2

T = TypeVar("T")


class TooFewRequests(LiLiCorrError):
    """The recording is too small to train on. It will do once the server has had more traffic."""


@dataclass(frozen=True, slots=True)
class RecordedEntry(Entry):
    """A training example that lies in a recording's file, and not in a shard."""

    recording: Recording

    def read(self) -> Answer:
        return self.recording.read(self, _read_answer)

    def teacher(self) -> tuple[Tensor, Tensor]:
        return self.recording.read(self, _read_top_tokens)


class Recording:
    """Reads a recording's requests, and copes with files that vanish or are damaged."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        check_readable(folder)
        self._folder = folder / REQUESTS
        self._say = say
        self._damaged: set[Path] = set()
        self._substitutes: list[Entry] = []
        """The training requests that existed at the last look. They stand in for lost ones."""

    def count_since(self, time_ns: int) -> int:
        """The number of usable requests that were recorded after this time."""
        return sum(name.time_ns > time_ns for name in _usable_names(self._folder))

    def split(self, held_out_folder: Path) -> tuple[list[Entry], list[Entry]]:
        """The requests to train on, and the held-out requests.

        The held-out ones are copied to `held_out_folder` and read from there, so that the server
        cannot delete them, and a resumed run measures on the same ones.
        """
        entries = self._entries(self._folder)
        training = [entry for entry in entries if not _is_held_out(entry)]
        newest_by_prompt = {entry.key: entry for entry in entries if _is_held_out(entry)}
        is_resumed = held_out_folder.exists()
        if not training or (len(newest_by_prompt) < _MIN_HELD_OUT and not is_resumed):
            raise TooFewRequests(
                f"The recording has {len(entries)} requests with an answer, which is too few. One "
                f"prompt in {_HOLD_OUT_ONE_IN} is held out, and at least {_MIN_HELD_OUT} must be. "
                "Send the server fifty different prompts or more."
            )
        if not is_resumed:
            paths = sorted(entry.path for entry in newest_by_prompt.values())
            _copy_to_new_folder(paths[-HELD_OUT_PROMPTS:], held_out_folder)
        held_out = [
            entry
            for entry in self._entries(held_out_folder)
            if self._try_to_read(entry, _read_top_tokens) is not None
        ]
        if not held_out:
            raise LiLiCorrError(
                f"No held-out request in {held_out_folder} can be read. Delete that folder."
            )
        return training, held_out

    def read(self, entry: Entry, reader: Callable[[Path], T]) -> T:
        """Read the entry's file. If it is deleted or damaged, read another training request's."""
        while (result := self._try_to_read(entry, reader)) is None:
            # If a substitute is lost too, their list is out of date.
            if not self._substitutes or entry in self._substitutes:
                present = self._entries(self._folder)
                self._substitutes = [other for other in present if not _is_held_out(other)]
            if not self._substitutes:
                raise TooFewRequests(
                    f"{self._folder} has been emptied. Send the server more requests."
                )
            entry = self._substitutes[entry.key % len(self._substitutes)]
        return result

    def _try_to_read(self, entry: Entry, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(entry.path)
        except (OSError, SafetensorError) as error:
            if entry.path.exists() and entry.path not in self._damaged:
                self._damaged.add(entry.path)
                self._say(f"{entry.path} is damaged ({error}), and is left out.")
            return None

    def _entries(self, folder: Path) -> list[Entry]:
        """The usable requests in a folder, from the oldest to the newest."""
        entries: list[Entry] = []
        for name in reversed(heapq.nlargest(_MAX_REQUESTS, _usable_names(folder))):
            path = folder / str(name)
            if path not in self._damaged:
                entries.append(RecordedEntry(path, 0, name.length, name.start, name.key, self))
        return entries


def _is_held_out(entry: Entry) -> bool:
    """The prompt's hash decides, so that no later round trains on a prompt that was held out."""
    return entry.key % _HOLD_OUT_ONE_IN == 0


def _usable_names(folder: Path) -> Iterator[Name]:
    """The requests with a token to draft. An answer's first token is never drafted."""
    with suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            name = Name.parse(file.name)
            if name and name.length - name.start >= 2:
                yield name


def _copy_to_new_folder(files: list[Path], folder: Path) -> None:
    """The folder appears only once it is complete. A file that has been deleted is skipped."""
    scratch = folder.with_suffix(".partial")
    scratch.mkdir(0o700, parents=True, exist_ok=True)
    for file in files:
        with suppress(FileNotFoundError):
            shutil.copy(file, scratch)
    scratch.rename(folder)


def _read_top_tokens(path: Path) -> tuple[Tensor, Tensor]:
    with safe_open(path, "pt") as file:
        return file.get_tensor("top_ids"), file.get_tensor("top_log_probs")


def _read_answer(path: Path) -> Answer:
    top_ids, top_log_probs = _read_top_tokens(path)
    with safe_open(path, "pt") as file:
        tokens = file.get_tensor("tokens").long()
        positions = file.get_tensor("positions").long()
        aux_hidden = expand(file.get_tensor("aux_hidden"), file.get_tensor("scales"))
    # The file has top tokens only for the answer, but training indexes them like `tokens`.
    start = len(tokens) - len(top_ids)
    top_ids = F.pad(top_ids, (0, 0, start, 0))
    top_log_probs = F.pad(top_log_probs, (0, 0, start, 0))
    return Answer(tokens, start, aux_hidden, top_ids, top_log_probs, positions)
