"""Copies the user's prompts to disk once, and reads them back in a shuffled order."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.data import Conversation


class Spool:
    """A file of prompts, one a line. Only the lines' offsets are held in memory."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path = path
        with path.open("rb") as lines:
            sizes = np.fromiter((len(line) for line in lines), dtype=np.int64)
        self._offsets = np.random.default_rng(seed).permutation(sizes.cumsum() - sizes)

    @staticmethod
    def write(path: Path, conversations: Iterable[Conversation]) -> None:
        with (
            replacing(path, is_private=True) as scratch,
            scratch.open("w", encoding="utf-8") as lines,
        ):
            for conversation in conversations:
                lines.write(json.dumps(conversation) + "\n")

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, start: int, stop: int) -> list[Conversation]:
        conversations = []
        with self._path.open("rb") as lines:
            for offset in self._offsets[start:stop]:
                lines.seek(offset)
                conversations.append(json.loads(lines.readline()))
        return conversations
