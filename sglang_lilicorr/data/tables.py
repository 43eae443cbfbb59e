"""CSV and TSV files. The header line gives the delimiter, so nothing is sniffed from prose."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sglang_lilicorr.data.files import Located, at_line, lines
from sglang_lilicorr.data.records import BadRecord, choose_field, fold, prompt_fields

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"
_TITLE_LINES = 10


def rows(path: Path, field: str | None) -> Iterator[Located]:
    if not any(line.strip() for line in lines(path)):
        return
    header_line, delimiter, header = _header(path, field)
    csv.field_size_limit(1 << 30)
    rest = islice(lines(path), header_line, None)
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
        width = max(index for index, name in enumerate(names) if name) + 1
        if len(cells) < width or any(folded[width:]):
            raise at_line(
                path,
                line,
                f"the row has {len(cells)} cells and the header {width}. Put a cell that holds "
                f"{delimiter!r} or a line break in double quotes.",
            )
        yield line, {name: _value(cell) for name, cell in zip(names, cells, strict=False)}


def _header(path: Path, field: str | None) -> tuple[int, str, list[str]]:
    """The first line that names a prompt column. A title or Excel's `sep=` may stand above it."""
    filled = ((n, line) for n, line in enumerate(lines(path), 1) if line.strip())
    top = list(islice(filled, _TITLE_LINES))
    for number, line in top:
        for delimiter in (*(d for d in _DELIMITERS if d in line), _ONE_COLUMN):
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if prompt_fields(header, field):
                try:
                    choose_field(header, field)
                except BadRecord as error:
                    raise at_line(path, number, str(error)) from None
                return number, delimiter, header
    number, line = top[0]
    raise at_line(
        path,
        number,
        f"{line.strip()!r:.80} is no header with a column {field or 'prompt'!r}. Add a header, "
        "or name the column with --prompt-field.",
    )


def _value(cell: str) -> Any:
    """A cell may hold a list of messages as JSON."""
    if re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', cell):
        try:
            return json.loads(cell)
        except ValueError:
            return {"broken JSON": cell}
    return cell
