"""Text and JSON files to records, each with the line on which it starts."""

from __future__ import annotations

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang_lilicorr.data.messages import fold, is_message
from sglang_lilicorr.data.reading import ReadOptions
from sglang_lilicorr.data.records import prompt_fields
from sglang_lilicorr.errors import LiLiCorrError

Located = tuple[int, Any]

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_HAS_NUL = (
    "this has a NUL character. Remove it or, if the file is UTF-16, give --encoding utf-16-le."
)
_FENCE = re.compile(r"\s*(`{3,}|~{3,}) ?[\w+-]*\s*")
_SPACE = re.compile(r"\s*")


def at_line(path: Path, line: int, message: str) -> LiLiCorrError:
    return LiLiCorrError(f"{path}, line {line}: {message}")


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The lines of a file. A Markdown fence around all of them counts as two blank lines."""
    text = _decoded_lines(path, encoding)
    for line in text:
        if _FENCE.fullmatch(line):
            yield "\n"
            yield from _without_closing_fence(text)
        else:
            yield line
            if line.strip():
                yield from text


def _without_closing_fence(text: Iterator[str]) -> Iterator[str]:
    held: list[str] = []  # A fence and the blank lines after it, until more text follows.
    for line in text:
        if line.strip():
            yield from held
            held.clear()
        if held or _FENCE.fullmatch(line):
            held.append(line)
        else:
            yield line


def refuse_fence(path: Path, number: int, line: str) -> None:
    """For a line that would become a prompt. The text around a fence may be prose or prompts."""
    if _FENCE.fullmatch(line):
        raise at_line(
            path,
            number,
            "this is a Markdown fence. Remove it, and any text that is no prompt. Save prompts "
            "that span lines as .jsonl.",
        )


def _decoded_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each ends in a line feed, whatever the file uses."""
    number, opener = 0, gzip.open if path.suffix.lower() == ".gz" else open
    wrong = f"this is not {encoding or 'UTF-8'}. Save the file as UTF-8, or give --encoding."
    try:
        with opener(path, "rb") as raw:
            start = raw.read(4)
        marked = next((name for name, mark in _MARKS.items() if start.startswith(mark)), "utf-8")
        with opener(path, "rt", encoding=encoding or marked, errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if _UNDECODED.search(line):
                    raise at_line(path, number, wrong)
                if "\0" in line:
                    raise at_line(path, number, _HAS_NUL)
                yield line.lstrip("\ufeff")  # Files that were joined have a mark on later lines.
    except UnicodeError:
        raise at_line(path, number + 1, wrong) from None
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise LiLiCorrError(f"{path} cannot be read ({why}). Check --prompts.") from None


def text_lines(path: Path, reading: ReadOptions) -> Iterator[Located]:
    numbered = enumerate(lines(path, reading.encoding), 1)
    filled = ((number, line) for number, line in numbered if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.lstrip().startswith('{"') and line.rstrip().endswith("}"):
            raise at_line(path, number, "this is JSON, not a prompt. Rename the file to .jsonl.")
        refuse_fence(path, number, line)
        yield number, line.removesuffix("\n")


def json_lines(path: Path, reading: ReadOptions) -> Iterator[Located]:
    filled = filter(None, map(str.strip, lines(path, reading.encoding)))
    if next(filled, "") in ("[", "{"):
        yield from json_document(path, reading)  # It is indented, so a record spans lines.
        return
    for number, line in enumerate(lines(path, reading.encoding), 1):
        yield from _values(path, line.rstrip(), number, reading.field)


def json_document(path: Path, reading: ReadOptions) -> Iterator[Located]:
    return _values(path, "".join(lines(path, reading.encoding)).rstrip(), 1, reading.field)


def _values(path: Path, text: str, first_line: int, field: str | None) -> Iterator[Located]:
    """The records in a run of JSON values: each value, or the items of a list that it is or has."""
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_members), first_line, 0

    def skip(index: int) -> int:
        return match.end() if (match := _SPACE.match(text, index)) else index

    def line_of(index: int) -> int:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, index), index
        return line

    def items(index: int) -> Iterator[tuple[int, Any]]:
        """Where each item of a list starts, or each key and value of an object. It is valid."""
        index = skip(index + 1)
        while text[index] not in "]}":
            item, end = decoder.raw_decode(text, index)
            yield index, item
            end = skip(end)
            index = skip(end + 1) if text[end] in ",:" else end

    at = skip(0)
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            message = f"this is not valid JSON ({error.msg}: column {error.colno}). Repair it."
            raise at_line(path, first_line + error.lineno - 1, message) from None
        if _is_record_list(value):
            yield from ((line_of(index), item) for index, item in items(at))
        elif _is_wrapper(value, field):
            inner = next(index for index, item in items(at) if _is_record_list(item))
            yield from ((line_of(index), item) for index, item in items(inner))
        else:
            yield line_of(at), value
        at = skip(end)


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeps both of a repeated key, so that a repeated prompt field is seen as ambiguous."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        members[f"{key} " if key in members else key] = value
    return members


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and not (value and is_message(value[0]))


def _is_wrapper(value: Any, field: str | None) -> bool:
    """Such as {"data": [...]} or {"prompts": [...]}."""
    if not isinstance(value, dict):
        return False
    lists = [fold(key) for key, member in value.items() if _is_record_list(member)]
    return (
        len(lists) == 1
        and lists[0] in ("data", "prompts", "rows", "items", "examples")
        and prompt_fields(value, field) in ([], lists)
    )
