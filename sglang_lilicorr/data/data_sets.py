"""Streams the rows of a Hub data set or of a data set's folder, named NAME[:CONFIG][@SPLIT]."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sglang_lilicorr.data.messages import BadRecord
from sglang_lilicorr.data.reading import NumberedRecord, ReadOptions
from sglang_lilicorr.data.records import choose_field
from sglang_lilicorr.errors import LiLiCorrError

MAX_ROWS = 1_000_000
_NAME_CONFIG_SPLIT = re.compile(r"(.+?)(?::([^:@/]+))?(?:@([^:@/]+))?")

_Row = Mapping[str, object]


def data_set_rows(source: str, options: ReadOptions) -> Iterator[NumberedRecord]:
    if options.encoding is not None:
        raise LiLiCorrError(f"{source} is not a file, and --encoding is for files. Leave it out.")
    for number, row in enumerate(_stream(source), 1):
        if number == 1:
            _check_columns(source, row, options.field)
        if number > MAX_ROWS:
            options.warn(f"{source}: only the first {MAX_ROWS:,} rows are read.")
            return
        yield number, row


def _check_columns(source: str, row: _Row, field: str | None) -> None:
    """Refuse a data set without a prompt column at once, rather than skip each of its rows."""
    try:
        choose_field(list(row), field)
    except BadRecord as error:
        raise LiLiCorrError(f"{source}: {error}") from None


def _stream(source: str) -> Iterator[_Row]:
    import datasets  # This is slow to import, and most runs read a file.

    parts = _NAME_CONFIG_SPLIT.fullmatch(source)
    if parts and not Path(source).exists():
        name, config, split = parts.groups()
    else:  # The name of a folder may contain ":" or "@".
        name, config, split = source, None, None
    folder = Path(name).expanduser()
    was_saved_to_disk = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    try:
        if was_saved_to_disk:
            loaded = datasets.load_from_disk(folder)
        else:
            location = str(folder) if folder.is_dir() else name
            loaded = datasets.load_dataset(location, config, streaming=True)
        yield from _choose_split(loaded, split, source) if isinstance(loaded, dict) else loaded
    except LiLiCorrError:
        raise
    except (OSError, ValueError) as error:
        raise LiLiCorrError(
            f"{source} is neither a prompt file nor a data set that can be read. Check the path "
            f"or the id. The datasets library says: {error}"
        ) from None


def _choose_split(
    splits: Mapping[str, Iterable[_Row]], wanted: str | None, source: str
) -> Iterable[_Row]:
    """Return the split that the user named, else the only one, else `train`."""
    wanted = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    if wanted not in splits:
        raise LiLiCorrError(
            f"{source} has no split {wanted!r}, only {', '.join(splits)}. Name one as NAME@SPLIT."
        )
    return splits[wanted]
