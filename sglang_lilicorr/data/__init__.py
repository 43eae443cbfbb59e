"""Prompts from files as people save them, and from data sets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path

from sglang_lilicorr.data import files, tables
from sglang_lilicorr.data.data_sets import read_data_set
from sglang_lilicorr.data.records import (
    BadRecord,
    Conversation,
    category_of,
    to_conversation,
)
from sglang_lilicorr.errors import LiLiCorrError

__all__ = ["Conversation", "read_categorised", "read_prompts"]

_READERS: dict[str, Callable[[Path, str | None], Iterator[files.Located]]] = {
    ".jsonl": files.json_lines,
    ".ndjson": files.json_lines,
    ".json": files.json_document,
    ".csv": tables.rows,
    ".tsv": tables.rows,
    ".txt": files.text_lines,
}


def read_prompts(source: str, field: str | None = None) -> Iterator[Conversation]:
    """Each prompt of a file, a data set's folder or a Hub data set, up to its last user turn."""
    return (conversation for _, conversation in read_categorised(source, field))


def read_categorised(source: str, field: str | None) -> Iterator[tuple[str | None, Conversation]]:
    """Each prompt after its `category`, where a file's record has one."""
    path = Path(source).expanduser()
    is_file = path.is_file() or (path.suffix.lower() in _READERS and not path.is_dir())
    found = False
    prompts = (
        _read_file(path, field) if is_file else zip(repeat(None), read_data_set(source, field))
    )
    for prompt in prompts:
        found = True
        yield prompt
    if not found:
        raise LiLiCorrError(f"{source} holds no prompts. Add some, or name another source.")


def _read_file(path: Path, field: str | None) -> Iterator[tuple[str | None, Conversation]]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise LiLiCorrError(
            f"{path}: the name does not tell the format. Save it as {', '.join(_READERS)}, or "
            "name the folder of a data set."
        )
    for line, record in reader(path, field):
        try:
            yield category_of(record), to_conversation(record, field)
        except BadRecord as error:
            raise files.at_line(path, line, str(error)) from None
