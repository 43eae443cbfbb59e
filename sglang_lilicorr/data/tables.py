"""CSV, TSV and Parquet. The header line gives the delimiter, so nothing is sniffed from prose."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sglang_lilicorr.data.files import Located, at_line, lines, refuse_fence
from sglang_lilicorr.data.messages import BadRecord, fold
from sglang_lilicorr.data.reading import ReadOptions
from sglang_lilicorr.data.records import choose_field, prompt_fields
from sglang_lilicorr.errors import LiLiCorrError

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"
_TITLE_LINES = 10


def parquet_rows(path: Path, reading: ReadOptions) -> Iterator[Located]:
    import pyarrow.parquet  # Slow to import, and most runs read text.

    if reading.encoding is not None:
        raise LiLiCorrError(f"{path} is Parquet, which is always UTF-8. Leave out --encoding.")
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, pyarrow.ArrowException) as error:
        raise LiLiCorrError(f"{path} cannot be read as Parquet ({error}). Check it.") from None


def rows(path: Path, reading: ReadOptions) -> Iterator[Located]:
    if not any(line.strip() for line in lines(path, reading.encoding)):
        return
    header_line, delimiter, header = _header(path, reading)
    csv.field_size_limit(1 << 30)
    rest = islice(lines(path, reading.encoding), header_line, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [fold(name) for name in header]
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            message = 'the quotes do not pair up. Close the cell, and write a quote in it as "".'
            raise at_line(path, line, message) from None
        if cells is None:
            return
        folded = [fold(cell) for cell in cells]
        if not any(folded) or folded == names:  # Files that were joined repeat their header.
            continue
        if len(cells) == 1:
            refuse_fence(path, line, cells[0])
        width = max(index for index, name in enumerate(names) if name) + 1
        if len(cells) < width or any(folded[width:]):
            raise at_line(
                path,
                line,
                f"the row has {len(cells)} cells and the header {width}. Put a cell that holds "
                f"{delimiter!r} or a line break in double quotes.",
            )
        yield line, {name: _value(cell) for name, cell in zip(names, cells, strict=False)}


def _header(path: Path, reading: ReadOptions) -> tuple[int, str, list[str]]:
    """The first line that names a prompt column. A title or Excel's `sep=` may stand above it."""
    numbered = enumerate(lines(path, reading.encoding), 1)
    filled = ((n, line) for n, line in numbered if line.strip().strip(_DELIMITERS))
    top, field, found = list(islice(filled, _TITLE_LINES)), reading.field, None
    for number, line in top:
        if split := _as_header(line, field):
            found = number, *split
        # A title may read "Prompts". It is the header only if the next line is none.
        if found and (not split or sum(bool(cell.strip()) for cell in split[1]) > 1):
            break
    if found:
        try:
            choose_field(found[2], field)
        except BadRecord as error:
            raise at_line(path, found[0], str(error)) from None
        return found
    number, line = top[0] if top else (1, "")
    raise at_line(
        path,
        number,
        f"{line.strip()!r:.80} is no header with a column {field or 'prompt'!r}. Add a header, "
        "or name the column with --prompt-field.",
    )


def _as_header(line: str, field: str | None) -> tuple[str, list[str]] | None:
    for delimiter in (*(d for d in _DELIMITERS if d in line), _ONE_COLUMN):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if prompt_fields(cells, field):
            return delimiter, cells
    return None


def _value(cell: str) -> Any:
    """A cell may hold a list of messages or tools as JSON."""
    if re.match(r'\s*\[\s*\{\s*"(role|from|content|value|type|function)"', cell):
        try:
            return json.loads(cell)
        except ValueError:
            return {"broken JSON": cell}
    return cell
