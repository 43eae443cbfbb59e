"""Reads the lines of a text file for the other readers, and the format of one prompt a line."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from sglang_lilicorr.data.reading import NumberedRecord, ReadOptions
from sglang_lilicorr.errors import LiLiCorrError

_MARKDOWN_FENCE = re.compile(r"\s*(`{3,}|~{3,}) ?[\w+-]*\s*")
_LINE_BREAK = re.compile(rb"\r\n?|\n")
_HAS_NUL = (
    "this has a NUL character. Remove it or, if the file is UTF-16, give --encoding utf-16-le."
)


def error_at_line(path: Path, line: int, message: str) -> LiLiCorrError:
    return LiLiCorrError(f"{path}, line {line}: {message}")


def text_lines(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    """Yield each line that is not blank as a prompt."""
    is_first = True
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if not (text := line.strip()):
            continue
        if is_first and text.startswith('{"') and text.endswith("}"):
            message = "this is JSON, not a prompt. Rename the file to .jsonl."
            raise error_at_line(path, number, message)
        is_first = False
        refuse_fence(path, number, line)
        yield number, line.removesuffix("\n")


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a file, without a Markdown fence that surrounds all of them.

    Text that is copied out of a chat often has such a fence. Its opening line is yielded as a
    blank one, so that line numbers stay right.
    """
    lines = _decoded_lines(path, encoding)
    for line in lines:
        if _MARKDOWN_FENCE.fullmatch(line):
            yield "\n"
            yield from _without_closing_fence(lines)
            return
        yield line
        if line.strip():
            break
    yield from lines


def refuse_fence(path: Path, number: int, line: str) -> None:
    """Refuse a fence inside a file, since the text around it could be either prose or prompts."""
    if _MARKDOWN_FENCE.fullmatch(line):
        raise error_at_line(
            path,
            number,
            "this is a Markdown fence. Remove it, and any text that is not a prompt. Save prompts "
            "that span lines as .jsonl.",
        )


def _without_closing_fence(lines: Iterator[str]) -> Iterator[str]:
    # A fence closes the file only if no text follows it, so it is held back until some does.
    held_back: list[str] = []
    for line in lines:
        if line.strip():
            yield from held_back
            held_back.clear()
        if held_back or _MARKDOWN_FENCE.fullmatch(line):
            held_back.append(line)
        else:
            yield line


def _decoded_lines(path: Path, encoding: str | None) -> Iterator[str]:
    number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            text = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)))
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise error_at_line(path, number, _HAS_NUL)
                # Files that were concatenated have a byte-order mark on later lines too.
                yield line.lstrip("\ufeff")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            # Python decodes many lines at once, so those before the bad byte are not counted yet.
            number += len(_LINE_BREAK.findall(error.object[: error.start]))
        message = f"this is not {encoding or 'UTF-8'}. Save the file as UTF-8, or give --encoding."
        raise error_at_line(path, number + 1, message) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LiLiCorrError(f"{path} cannot be read ({cause}). Check --prompts.") from None
