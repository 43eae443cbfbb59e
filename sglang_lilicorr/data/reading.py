"""How a source is read, and the count of what it loses on the way."""

from __future__ import annotations

import io
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sglang_lilicorr.errors import LiLiCorrError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadOptions:
    field: str | None = None
    encoding: str | None = None
    say: Callable[[str], None] = logger.warning

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise LiLiCorrError(
                f"--encoding {self.encoding} is unknown. Use one such as cp1252, gbk or shift_jis."
            ) from None


class Tally:
    def __init__(self) -> None:
        self.unused: dict[str, None] = {}
        self._skipped: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def skip(self, where: str, why: str) -> None:
        self._skipped[why] += 1
        self._firsts.setdefault(why, where)

    def notes(self) -> list[str]:
        notes = [
            f"left out {count:,} rows. The first is {self._firsts[why]}: {why}"
            for why, count in self._skipped.most_common(8)
        ]
        if rest := sum(count for _, count in self._skipped.most_common()[8:]):
            notes.append(f"left out {rest:,} rows for other reasons.")
        if self.unused:
            notes.append(f"these fields are not used: {', '.join(map(repr, self.unused)):.400}.")
        return notes
