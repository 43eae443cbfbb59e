"""Writes results.json and results.png, which appear together once a benchmark is complete."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError

_RECORD = "results.json"
_PLOT = "results.png"


def check_unused(folder: Path) -> None:
    """Refuse a folder in which results would be overwritten."""
    for name in (_RECORD, _PLOT):
        if os.path.lexists(folder / name):
            raise LiLiCorrError(
                f"{folder} holds {name}, perhaps of an earlier run. Name another --output."
            )


def prepare(folder: Path) -> None:
    """Make the folder now, so that a bad one is refused before the benchmark and not after it."""
    check_unused(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LiLiCorrError(
            f"Cannot make {folder} ({error.strerror}). Name another --output."
        ) from None
    if not os.access(folder, os.W_OK):
        raise LiLiCorrError(f"Cannot write to {folder}. Name another --output.")


def write(folder: Path, record: Mapping[str, object], figure: Figure) -> None:
    """Write both files. Neither appears under its name until both are complete."""
    try:
        with replacing(folder / _RECORD) as record_file, replacing(folder / _PLOT) as plot_file:
            record_file.write_text(json.dumps(record, indent=2) + "\n")
            figure.savefig(plot_file, format="png", dpi=90)
    except OSError as error:
        raise LiLiCorrError(
            f"Cannot save the results in {folder} ({error.strerror}). Name another --output."
        ) from None
