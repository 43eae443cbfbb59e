"""Prompts streamed from a Hub data set or a data set's folder, named NAME[:CONFIG][@SPLIT]."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sglang_lilicorr.data.files import Located
from sglang_lilicorr.data.messages import BadRecord
from sglang_lilicorr.data.reading import ReadOptions
from sglang_lilicorr.data.records import choose_field
from sglang_lilicorr.errors import LiLiCorrError

MAX_ROWS = 1_000_000


def data_set_rows(source: str, reading: ReadOptions) -> Iterator[Located]:
    if reading.encoding is not None:
        raise LiLiCorrError(f"{source} is no file, and --encoding is for files. Leave it out.")
    for number, row in enumerate(islice(_rows(source), MAX_ROWS + 1), 1):
        try:
            if number == 1:
                choose_field(list(row), reading.field)
        except BadRecord as error:
            raise LiLiCorrError(f"{source}: {error}") from None
        if number > MAX_ROWS:
            reading.say(f"{source}: only the first {MAX_ROWS:,} rows are read.")
        else:
            yield number, row


def _rows(source: str) -> Iterator[dict[str, Any]]:
    import datasets  # Slow to import, and most runs read a file.

    name, config, split = source, None, None
    parts = re.fullmatch(r"(.+?)(?::([^:@/]+))?(?:@([^:@/]+))?", source)
    if parts and not Path(source).exists():
        name, config, split = parts.groups()
    folder = Path(name).expanduser()
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(folder)
        else:
            location = str(folder) if folder.is_dir() else name
            splits = datasets.load_dataset(location, config, streaming=True)
        yield from _split(splits, split, source) if isinstance(splits, dict) else splits
    except LiLiCorrError:
        raise
    except (OSError, ValueError) as error:
        raise LiLiCorrError(
            f"{source} is neither a prompt file nor a data set that can be read. Check the path "
            f"or the id. The datasets library says: {error}"
        ) from None


def _split(splits: dict[str, Any], wanted: str | None, source: str) -> Any:
    wanted = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    if wanted not in splits:
        raise LiLiCorrError(
            f"{source} has no split {wanted!r}, only {', '.join(splits)}. Name one as NAME@SPLIT."
        )
    return splits[wanted]
