"""Reads the records of JSON and JSON Lines files, each with the line on which it starts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from sglang_lilicorr.data.files import error_at_line, read_lines
from sglang_lilicorr.data.messages import fold, is_message
from sglang_lilicorr.data.reading import NumberedRecord, ReadOptions
from sglang_lilicorr.data.records import prompt_fields

_WRAPPER_KEYS = ("data", "prompts", "rows", "items", "examples")
_NOT_SPACE = re.compile(r"\S|\Z")

_Placed = tuple[int, object]
"""A JSON value, preceded by its offset in the text."""


def json_lines(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    """Yield the records of a file that has one on each line."""
    stripped = (line.strip() for line in read_lines(path, options.encoding))
    first_line = next(filter(None, stripped), "")
    if first_line in ("[", "{"):  # Despite its name, the file is an indented document.
        yield from json_document(path, options)
        return
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        yield from _numbered_records(path, line, number, options.field)


def json_document(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    """Yield the records of a file that is one JSON value, or several in a row."""
    text = "".join(read_lines(path, options.encoding))
    return _numbered_records(path, text, 1, options.field)


def _numbered_records(
    path: Path, text: str, first_line: int, field: str | None
) -> Iterator[NumberedRecord]:
    line = first_line
    counted_up_to = 0
    try:
        for offset, record in _records(text.rstrip(), field):
            line += text.count("\n", counted_up_to, offset)
            counted_up_to = offset
            yield line, record
    except json.JSONDecodeError as error:
        message = f"this is not valid JSON ({error.msg}: column {error.colno}). Repair it."
        raise error_at_line(path, first_line + error.lineno - 1, message) from None


def _records(text: str, field: str | None) -> Iterator[_Placed]:
    """Yield each top-level value, or the items of the list of records that it is or wraps."""
    offset = _skip_space(text, 0)
    while offset < len(text):
        value, end = _DECODER.raw_decode(text, offset)
        if _is_record_list(value):
            yield from _children(text, offset)
        elif _is_wrapper(value, field):
            starts = (start for start, child in _children(text, offset) if _is_record_list(child))
            yield from _children(text, next(starts))
        else:
            yield offset, value
        offset = _skip_space(text, end)


def _children(text: str, start: int) -> Iterator[_Placed]:
    """Yield the items of the valid list at `start`, or the keys and values of an object.

    `json.loads` does not tell where an item stands, and an error about it has to name its line.
    """
    offset = _skip_space(text, start + 1)
    while text[offset] not in "]}":
        child, end = _DECODER.raw_decode(text, offset)
        yield offset, child
        offset = _skip_space(text, end)
        if text[offset] in ",:":
            offset = _skip_space(text, offset + 1)


def _skip_space(text: str, offset: int) -> int:
    return next(_NOT_SPACE.finditer(text, offset)).start()


def _is_record_list(value: object) -> bool:
    """Tell a list of records from a list of messages, which is a single record."""
    return isinstance(value, list) and not (value and is_message(value[0]))


def _is_wrapper(value: object, field: str | None) -> bool:
    """Recognise an object that only wraps the records, such as {"data": [...]}."""
    if not isinstance(value, dict):
        return False
    list_keys = [fold(key) for key, child in value.items() if _is_record_list(child)]
    return (
        len(list_keys) == 1
        and list_keys[0] in _WRAPPER_KEYS
        and prompt_fields(value, field) in ([], list_keys)
    )


def _keep_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Keep both values of a repeated key, so that a repeated prompt field is seen as ambiguous.

    The second key gets a trailing space, which `fold` removes again.
    """
    members: dict[str, object] = {}
    for key, value in pairs:
        members[f"{key} " if key in members else key] = value
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_keep_repeated_keys)
