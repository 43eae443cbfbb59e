"""Prompts from files as people save them, and from data sets."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from sglang_lilicorr.data import files, request_logs, tables
from sglang_lilicorr.data.data_sets import data_set_rows
from sglang_lilicorr.data.messages import BadRecord, Conversation, Unusable
from sglang_lilicorr.data.reading import ReadOptions, Tally
from sglang_lilicorr.data.records import category_of, to_conversation
from sglang_lilicorr.errors import LiLiCorrError

__all__ = ["Conversation", "ReadOptions", "read_categorised", "read_prompts"]

_Reader = Callable[[Path, ReadOptions], Iterator[files.Located]]
_READERS: dict[str, _Reader] = {
    ".jsonl": files.json_lines,
    ".ndjson": files.json_lines,
    ".json": files.json_document,
    ".csv": tables.rows,
    ".tsv": tables.rows,
    ".parquet": tables.parquet_rows,
    ".txt": files.text_lines,
    ".log": request_logs.requests,
}


def read_prompts(source: str, reading: ReadOptions | None = None) -> Generator[Conversation]:
    """Each prompt of a file, a data set's folder or a Hub data set, without its last answer."""
    with closing(read_categorised(source, reading)) as prompts:
        yield from (conversation for _, conversation in prompts)


def read_categorised(
    source: str, reading: ReadOptions | None
) -> Generator[tuple[str | None, Conversation]]:
    """Each prompt after its `category`, where its record has one. What is left out is said."""
    reading, path, tally, found = (
        reading or ReadOptions(),
        Path(source).expanduser(),
        Tally(),
        False,
    )
    is_file = path.is_file() or (_suffix(path) in _READERS and not path.is_dir())
    records = _reader(path, reading)(path, reading) if is_file else data_set_rows(source, reading)
    unit = "line" if is_file and _suffix(path) != ".parquet" else "row"
    try:
        for number, record in records:
            try:
                conversation = to_conversation(record, reading.field, tally.unused)
            except BadRecord as error:
                if is_file and not isinstance(error, Unusable):  # No user can mend a data set.
                    raise LiLiCorrError(f"{path}, {unit} {number}: {error}") from None
                tally.skip(f"{unit} {number}", str(error))
                continue
            found = True
            yield category_of(record), conversation
    finally:
        for note in tally.notes() if found else ():
            reading.say(f"{source}: {note}")
    if not found:
        why = "".join(f" We {note}" for note in tally.notes()[:1] if "left out" in note)
        raise LiLiCorrError(f"{source} holds no prompts. Add some, or name another source.{why}")


def _suffix(path: Path) -> str:
    """SGLang adds the hour to the name of a log that it has closed."""
    name = Path(path.name.lower().removesuffix(".gz"))
    return ".log" if ".log" in name.suffixes and name.suffix not in _READERS else name.suffix


def _reader(path: Path, reading: ReadOptions) -> _Reader:
    if (reader := _READERS.get(_suffix(path))) is None:
        raise LiLiCorrError(
            f"{path}: the name does not tell the format. Save it as {', '.join(_READERS)}, or "
            "name the folder of a data set."
        )
    may_be_log = reader in (files.json_lines, files.json_document, files.text_lines)
    return request_logs.requests if may_be_log and request_logs.is_log(path, reading) else reader
