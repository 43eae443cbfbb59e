"""Reads prompts from files, in the layouts in which people save them, and from data sets.

A reader for each format turns a source into numbered records, `records.py` turns a record into a
conversation, and `chat.py` turns a conversation into the target's tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from sglang_lilicorr.data import files, json_files, request_logs, tables
from sglang_lilicorr.data.data_sets import data_set_rows
from sglang_lilicorr.data.given_answers import answer_in
from sglang_lilicorr.data.messages import ANSWER, BadRecord, Conversation, UnusableRecord
from sglang_lilicorr.data.reading import NumberedRecord, Omissions, ReadOptions
from sglang_lilicorr.data.records import category_of, to_conversation
from sglang_lilicorr.errors import LiLiCorrError

__all__ = ["Conversation", "ReadOptions", "read_categorised", "read_prompts"]

_Reader = Callable[[Path, ReadOptions], Iterator[NumberedRecord]]
_READERS: dict[str, _Reader] = {
    ".jsonl": json_files.json_lines,
    ".ndjson": json_files.json_lines,
    ".json": json_files.json_document,
    ".csv": tables.csv_rows,
    ".tsv": tables.csv_rows,
    ".parquet": tables.parquet_rows,
    ".txt": files.text_lines,
    ".log": request_logs.logged_requests,
}
_MAY_BE_A_LOG = (".jsonl", ".ndjson", ".json", ".txt")


def read_prompts(source: str, options: ReadOptions | None = None) -> Generator[Conversation]:
    """Yield each prompt of a file, a data set's folder or a Hub data set.

    A conversation that ends with an answer is yielded without it, unless `options` ask for it.
    """
    with closing(read_categorised(source, options)) as prompts:
        yield from (conversation for _, conversation in prompts)


def read_categorised(
    source: str, options: ReadOptions | None
) -> Generator[tuple[str | None, Conversation]]:
    """Yield the category and the prompt of each record. The category is None if it has none.

    Records and fields that were left out are reported to `options.warn` when reading ends.
    """
    options = options or ReadOptions()
    path = Path(source).expanduser()
    # A missing path that is named like a prompt file is an error, not a Hub id to look up.
    is_file = path.is_file() or (_suffix(path) in _READERS and not path.is_dir())
    records = _file_records(path, options) if is_file else data_set_rows(source, options)
    unit = "line" if is_file and _suffix(path) != ".parquet" else "row"
    omissions = Omissions()
    found_any = False
    try:
        for number, record in records:
            try:
                conversation, unused_fields = to_conversation(record, options.field)
            except BadRecord as error:
                # Users can repair their own file, but not someone else's data set.
                if is_file and not isinstance(error, UnusableRecord):
                    raise LiLiCorrError(f"{path}, {unit} {number}: {error}") from None
                omissions.add_record(f"{unit} {number}", str(error))
                continue
            if options.with_answers:
                answer, answer_field = answer_in(record, options.field)
                if answer:
                    conversation.append({"role": ANSWER, "content": answer})
                    unused_fields = [name for name in unused_fields if name != answer_field]
            omissions.add_fields(unused_fields)
            found_any = True
            yield category_of(record), conversation
    finally:  # The caller may stop early, and should still learn what was left out so far.
        if found_any:
            for warning in omissions.warnings():
                options.warn(f"{source}: {warning}")
    if not found_any:
        message = f"{source} holds no prompts. Add some, or name another source."
        if warnings := omissions.warnings():
            message += f" We {warnings[0]}"
        raise LiLiCorrError(message)


def _suffix(path: Path) -> str:
    """Return the suffix that tells the file's format, in lower case and without `.gz`."""
    name = Path(path.name.lower().removesuffix(".gz"))
    # SGLang appends the hour to a log that it has rotated, as in host_0.log.2026-01-01_10.
    is_rotated_log = ".log" in name.suffixes and name.suffix not in _READERS
    return ".log" if is_rotated_log else name.suffix


def _file_records(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    suffix = _suffix(path)
    if suffix not in _READERS:
        raise LiLiCorrError(
            f"{path}: the name does not tell the format. Save it as {', '.join(_READERS)}, or "
            "name the folder of a data set."
        )
    if suffix in _MAY_BE_A_LOG and request_logs.is_log(path, options):
        suffix = ".log"
    return _READERS[suffix](path, options)
