"""Saves and loads the state from which the training stage resumes."""

from __future__ import annotations

import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.training.optimizer import SoapState

FORMAT = 1

Weights = dict[str, Tensor]
OptimizerState = dict[int, SoapState]


@dataclass
class History:
    """Holds what the training stage has spent, measured and settled so far."""

    samples: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    acceptance: list[tuple[int, float]] = field(default_factory=list)
    """Each measurement's step, and the tokens per verify on held-out answers after that step."""
    held_out_keys: list[int] = field(default_factory=list)
    """The hashes of the prompts that the first and the latest measurement were made on."""
    rate_scales: list[float] = field(default_factory=list)
    """Each tensor's factor on the learning rate. It depends on the weights at the run's start."""

    @property
    def steps(self) -> int:
        return len(self.losses)


def save_state(path: Path, history: History, weights: Weights, optimizer: OptimizerState) -> None:
    state = {"history": asdict(history), "weights": weights, "optimizer": optimizer}
    # We open the file ourselves, because torch's own writer does not say why a write has failed.
    with replacing(path, is_private=True) as scratch, scratch.open("wb") as file:
        torch.save({"format": FORMAT} | state, file)


def load_state(path: Path) -> tuple[History, Weights, OptimizerState]:
    fix = "Delete that file to train afresh on the answers that are already written."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise LiLiCorrError(f"{path} is damaged ({error!s:.80}). {fix}") from None
    if state.get("format") != FORMAT:
        raise LiLiCorrError(f"{path} has format {state.get('format')}, not {FORMAT}. {fix}")
    return History(**state["history"]), state["weights"], state["optimizer"]
