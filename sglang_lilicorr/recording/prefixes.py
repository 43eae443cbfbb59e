"""The target does not compute a cached prefix again. Its rows come from an earlier request."""

from bisect import bisect_left, insort
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from sglang_lilicorr.recording.transcript import Rows, Transcript

_TEXTS, _NEIGHBOURS = 1024, 2


class Prefixes:
    """In sorted order, the texts that share the most with a new one stand next to it."""

    def __init__(self) -> None:
        self._sorted: list[tuple[str, bytes]] = []
        self._sources: dict[tuple[str, bytes], list[Transcript | Path]] = {}

    def add(self, transcript: Transcript, source: Transcript | Path) -> None:
        if (text := _text(transcript)) not in self._sources:
            insort(self._sorted, text)
        running = [one for one in self._sources.pop(text, []) if not isinstance(one, Path)]
        self._sources[text] = [*running, source]
        if len(self._sources) > _TEXTS:
            self._forget(next(iter(self._sources)))

    def remove(self, transcript: Transcript) -> None:
        if transcript in (sources := self._sources.get(text := _text(transcript), [])):
            sources.remove(transcript)
            if not sources:
                self._forget(text)

    def fill(self, transcript: Transcript, cached: int) -> int:
        """Give it the rows of its first `cached` tokens. Return how many were not found."""
        missing, place = transcript.kept(0, cached), bisect_left(self._sorted, _text(transcript))
        near = self._sorted[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        own = {text: _shared(transcript, *text) for text in near}
        for text in sorted(near, key=own.__getitem__, reverse=True):
            wanted = missing[missing < own[text]]
            if len(wanted) and (rows := _rows(self._sources[text][0])) is not None:
                transcript.add(rows := rows.at(np.isin(rows.positions, wanted)))
                missing = np.setdiff1d(missing, rows.positions)
        return len(missing)

    def _forget(self, text: tuple[str, bytes]) -> None:
        del self._sources[text], self._sorted[bisect_left(self._sorted, text)]


def _text(transcript: Transcript) -> tuple[str, bytes]:
    return transcript.namespace, transcript.tokens.tobytes()


def _shared(transcript: Transcript, namespace: str, data: bytes) -> int:
    other = np.frombuffer(data, transcript.tokens.dtype)[: len(transcript.tokens)]
    is_same = np.append(other == transcript.tokens[: len(other)], False)
    return int(is_same.argmin()) if namespace == transcript.namespace else 0


def _rows(source: Transcript | Path) -> Rows | None:
    if isinstance(source, Transcript):
        return source.rows()
    try:
        stored = load_file(source)
    except (OSError, SafetensorError):  # The cap has taken it.
        return None
    return Rows(*(stored[name][:-1] for name in Rows._fields))
