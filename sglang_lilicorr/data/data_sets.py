"""Prompts streamed from a Hub data set or a data set's folder, named NAME[:CONFIG][@SPLIT]."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sglang_lilicorr.data.records import (
    BadRecord,
    Conversation,
    choose_field,
    to_conversation,
)
from sglang_lilicorr.errors import LiLiCorrError

MAX_ROWS = 1_000_000
logger = logging.getLogger(__name__)


def read_data_set(source: str, field: str | None) -> Iterator[Conversation]:
    """Its user cannot mend a data set, so rows without a usable prompt are counted and left out."""
    skipped, first = 0, ""
    for number, row in enumerate(islice(_rows(source), MAX_ROWS), 1):
        try:
            if number == 1:
                field = choose_field(list(row), field)
        except BadRecord as error:
            raise LiLiCorrError(f"{source}: {error}") from None
        try:
            yield to_conversation(row, field)
        except BadRecord as error:
            skipped, first = skipped + 1, first or f"row {number}: {error}"
    if skipped:
        logger.warning("%s: left out %d rows. The first is %s", source, skipped, first)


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
