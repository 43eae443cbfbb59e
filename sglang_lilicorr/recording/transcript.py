"""One request's rows, from the pieces that its steps bring to the tensors of its file."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sglang_lilicorr.recording.format import ANSWER_TOKENS, FIRST_TOKENS, PROMPT_TOKENS, TOP_K

Array = np.ndarray
_UNLIKELY, _LEAST = -12.0, -100.0


class Take(Protocol):
    def __call__(self, arrays: list[Array], /) -> None: ...


class Rows(NamedTuple):
    positions: Array
    aux_hidden: Array
    scales: Array

    def at(self, index: Array) -> "Rows":
        return Rows(*(part[index] for part in self))


class Transcript:
    def __init__(
        self, prompt: Array, namespace: str, is_private: bool = False, sessions: Sequence[str] = ()
    ) -> None:
        """A private one is never written.

        Others in its `namespace`, which is its LoRA adapter and its salt, may take the rows of
        the first tokens that their own prompts have too.
        """
        self.is_private = is_private
        self.namespace = namespace
        self.sessions = sessions
        self.tokens, self.start = prompt, len(prompt)
        self.nbytes = 0
        self._pieces: list[Rows] = []
        self._teachers: list[tuple[Array, ...]] = []

    def kept(self, first: int, end: int) -> Array:
        """Of these positions, those that are recorded."""
        tail = max(FIRST_TOKENS, self.start - PROMPT_TOKENS + FIRST_TOKENS)
        last = self.start + ANSWER_TOKENS - 1
        spans = (first, min(end, FIRST_TOKENS)), (max(first, tail), min(end, last))
        return np.concatenate([np.arange(*span) for span in spans])

    def add(self, rows: Rows) -> None:
        if len(rows.positions):
            self._pieces.append(rows)
            self.nbytes += sum(part.nbytes for part in rows)

    def add_teacher(self, positions: Array, ids: Array, log_probs: Array) -> None:
        """The target's likeliest tokens for these positions."""
        self._teachers.append((positions, ids, log_probs))

    def end(self, answer: Sequence[int]) -> None:
        self.tokens = np.concatenate([self.tokens, np.array(answer, self.tokens.dtype)])

    def rows(self) -> Rows | None:
        if not self._pieces:
            return None
        rows = Rows(*map(np.concatenate, zip(*self._pieces, strict=True)))
        return rows.at(np.unique(rows.positions, return_index=True)[1])

    def tensors(self) -> dict[str, Array] | None:
        """No model has read the last token, so its row is zero."""
        if (rows := self.rows()) is None:
            return None
        is_kept = rows.positions < min(len(self.tokens), self.start + ANSWER_TOKENS) - 1
        if not is_kept.any() or not np.isfinite(rows.scales[is_kept]).all():
            return None
        positions, values, scales = rows.at(is_kept)
        positions = np.append(positions, positions[-1] + 1)
        tokens = self.tokens[positions]
        answer = tokens[positions >= self.start]
        # A token that a prefill drew has no teacher, and counts as certain.
        ids = (answer[:, None] - np.arange(TOP_K)) % max(TOP_K, tokens.max() + 1)
        log_probs = np.tile(np.where(np.arange(TOP_K), _UNLIKELY, 0.0), (len(answer), 1))
        for at, *teacher in self._teachers:
            is_inside = (places := at - self.start) < len(answer)
            ids[places[is_inside]], log_probs[places[is_inside]] = (x[is_inside] for x in teacher)
        return {
            "tokens": tokens.astype(np.int32),
            "positions": positions.astype(np.int32),
            "aux_hidden": np.pad(values, ((0, 1), (0, 0))),
            "scales": np.pad(scales, ((0, 1), (0, 0))),
            "top_ids": ids.astype(np.int32),
            "top_log_probs": np.fmax(log_probs, _LEAST).astype(np.float16),
        }


def add_prompts(
    transcripts: Sequence[Transcript], positions: Sequence[Array], parts: list[Array]
) -> None:
    end = 0
    for transcript, own in zip(transcripts, positions, strict=True):
        start, end = end, end + len(own)
        transcript.add(Rows(own, *(part[start:end].copy() for part in parts)))


def add_paths(transcripts: Sequence[Transcript], arrays: list[Array]) -> None:
    spans, *parts = arrays
    for row, (transcript, (first, end)) in enumerate(zip(transcripts, spans, strict=True)):
        values, scales, *teacher = (part[row, : end - first].copy() for part in parts)
        transcript.add(Rows(positions := np.arange(first, end), values, scales))
        transcript.add_teacher(positions + 1, *teacher)
