"""Reads the rows of CSV, TSV and Parquet files as records.

The delimiter is taken from the header line. `csv.Sniffer` would guess it from the rows, whose
prompts are prose that is full of commas and semicolons.
"""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sglang_lilicorr.data.files import error_at_line, read_lines, refuse_fence
from sglang_lilicorr.data.messages import BadRecord, fold
from sglang_lilicorr.data.reading import NumberedRecord, ReadOptions
from sglang_lilicorr.data.records import choose_field, prompt_fields
from sglang_lilicorr.errors import LiLiCorrError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""The csv module needs a delimiter even for a single column. No prose has this character."""
_LINES_SEARCHED_FOR_HEADER = 10
_MAX_CELL_CHARACTERS = 1 << 30
_PARQUET_BATCH_ROWS = 1024
_JSON_CELL = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value|type|function)"')


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def parquet_rows(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    import pyarrow.parquet  # This is slow to import, and most runs read text.

    if options.encoding is not None:
        raise LiLiCorrError(f"{path} is Parquet, which is always UTF-8. Leave out --encoding.")
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate(rows, 1)
    except (OSError, pyarrow.ArrowException) as error:
        raise LiLiCorrError(f"{path} cannot be read as Parquet ({error}). Check it.") from None


def csv_rows(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    """Yield each row below the header, as a mapping from the column's name to the cell."""
    if not any(line.strip() for line in read_lines(path, options.encoding)):
        return
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    header = _find_header(path, options)
    names = [fold(name) for name in header.names]
    # Spreadsheets may add empty columns on the right, which a row need not have.
    columns = 1 + max(index for index, name in enumerate(names) if name)
    for line, cells in _cells_below(header, path, options):
        folded = [fold(cell) for cell in cells]
        # Files that were concatenated repeat their header.
        if not any(folded) or folded == names:
            continue
        if len(cells) == 1:
            refuse_fence(path, line, cells[0])
        if len(cells) < columns or any(folded[columns:]):
            raise error_at_line(
                path,
                line,
                f"the row has {len(cells)} cells and the header {columns}. Put a cell that holds "
                f"{header.delimiter!r} or a line break in double quotes.",
            )
        yield line, dict(zip(names, map(_parse_cell, cells), strict=False))


def _cells_below(
    header: _Header, path: Path, options: ReadOptions
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, after the number of the line on which the row starts."""
    lines = islice(read_lines(path, options.encoding), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        message = 'the quotes do not pair up. Close the cell, and write a quote in it as "".'
        raise error_at_line(path, line, message) from None


def _find_header(path: Path, options: ReadOptions) -> _Header:
    """Find the line that names the prompt column. A title or Excel's `sep=` may stand above it."""
    numbered = enumerate(read_lines(path, options.encoding), 1)
    filled = ((number, line) for number, line in numbered if line.strip().strip(_DELIMITERS))
    top_lines = list(islice(filled, _LINES_SEARCHED_FOR_HEADER))
    header = None
    for number, line in top_lines:
        if candidate := _as_header(number, line, options.field):
            header = candidate
            # A lone "Prompts" may be a title, in which case the next line is the real header.
            if sum(bool(name.strip()) for name in header.names) > 1:
                break
        elif header:
            break
    if header is None:
        number, line = top_lines[0] if top_lines else (1, "")
        raise error_at_line(
            path,
            number,
            f"there is no header with a column {options.field or 'prompt'!r}. The file starts "
            f"with {line.strip()!r:.80}. Add a header, or name the column with --prompt-field.",
        )
    try:
        choose_field(header.names, options.field)
    except BadRecord as error:
        raise error_at_line(path, header.line, str(error)) from None
    return header


def _as_header(number: int, line: str, field: str | None) -> _Header | None:
    """Split a line at the first delimiter that gives a prompt column, if any does."""
    present = [delimiter for delimiter in _DELIMITERS if delimiter in line]
    for delimiter in (*present, _NO_DELIMITER):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if prompt_fields(names, field):
            return _Header(number, delimiter, names)
    return None


def _parse_cell(cell: str) -> object:
    """Parse a cell that holds a list of messages or tools as JSON. Any other cell stays text."""
    if not _JSON_CELL.match(cell):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        # This is refused as a prompt or as tools, and does no harm in a column that is not used.
        return {"broken JSON": cell}
