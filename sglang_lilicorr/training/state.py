"""Where the training stage stands, and the file that it resumes from."""

from __future__ import annotations

import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.folder import FORMAT


@dataclass
class History:
    samples: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    acceptance: list[tuple[int, float]] = field(default_factory=list)
    """The step, and the held-out tokens per verify after it."""

    @property
    def steps(self) -> int:
        return len(self.losses)


def save_state(path: Path, history: History, weights: Any, optimizer: Any) -> None:
    state = {"history": asdict(history), "weights": weights, "optimizer": optimizer}
    # Given a path, torch would not say why a write has failed.
    with replacing(path, is_private=True) as scratch, scratch.open("wb") as file:
        torch.save({"format": FORMAT} | state, file)


def load_state(path: Path) -> tuple[History, Any, Any]:
    fix = "Delete that file to train afresh on the answers that are already written."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise LiLiCorrError(f"{path} is damaged ({error!s:.80}). {fix}") from None
    if state.get("format") != FORMAT:
        raise LiLiCorrError(f"{path} has format {state.get('format')}, not {FORMAT}. {fix}")
    return History(**state["history"]), state["weights"], state["optimizer"]
