"""Holds what all prompt readers share: their options, and the count of what they leave out."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sglang_lilicorr.errors import LiLiCorrError

logger = logging.getLogger(__name__)

NumberedRecord = tuple[int, object]
"""A record, preceded by the number of the line or the row at which it starts."""

_MAX_REASONS_SHOWN = 8


@dataclass(frozen=True)
class ReadOptions:
    """Says how a source of prompts is read."""

    field: str | None = None
    """The field or column that holds the prompt, from --prompt-field."""
    encoding: str | None = None
    """The encoding of a text file, from --encoding."""
    warn: Callable[[str], None] = logger.warning
    """Receives each warning about what was left out."""
    with_answers: bool = False
    """If set, a conversation ends with its record's answer. See `given_answers.split_answer`."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise LiLiCorrError(
                f"--encoding {self.encoding} is unknown. Use one such as cp1252, gbk or shift_jis."
            ) from None


class Omissions:
    """Collects the records and fields of a source that were left out, to report them once."""

    def __init__(self) -> None:
        self._count_by_reason: Counter[str] = Counter()
        self._first_place_by_reason: dict[str, str] = {}
        self._unused_fields: dict[str, None] = {}  # A dict keeps the order that a set would lose.

    def add_record(self, place: str, reason: str) -> None:
        self._count_by_reason[reason] += 1
        self._first_place_by_reason.setdefault(reason, place)

    def add_fields(self, names: Iterable[str]) -> None:
        self._unused_fields.update(dict.fromkeys(names))

    def warnings(self) -> list[str]:
        """Describe the omissions, starting with the most common reason."""
        ranked = self._count_by_reason.most_common()
        warnings = [
            f"left out {_rows(count)}. The first is {self._first_place_by_reason[reason]}: {reason}"
            for reason, count in ranked[:_MAX_REASONS_SHOWN]
        ]
        if others := sum(count for _, count in ranked[_MAX_REASONS_SHOWN:]):
            warnings.append(f"left out {_rows(others)} for other reasons.")
        if self._unused_fields:
            names = ", ".join(map(repr, self._unused_fields))
            warnings.append(f"these fields are not used: {names:.400}.")
        return warnings


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
