"""SOAP (arXiv 2409.11321): AdamW in the eigenbasis of each matrix's gradient statistics.

A drafter's inputs and outputs are the target's, whose channels are strongly correlated, and plain
AdamW is slow on those. torch's Muon would serve too, but it multiplies in bfloat16, which most CPUs
emulate.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _SQUARES, _STATISTICS = 0.9, 0.99, 0.95
_STEPS_PER_STATISTIC, _STEPS_PER_BASIS = 4, 24


class Soap(torch.optim.Optimizer):
    """Sides longer than `max_side`, and all tensors but matrices, are left in their own basis."""

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float, max_side: int
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "max_side": max_side})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(_first_state(parameter, group["max_side"]))
                if parameter.ndim == 2:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(_direction(parameter.grad, state), alpha=group["lr"])


def _first_state(parameter: Tensor, max_side: int) -> dict[str, Any]:
    sides = {s: n for s, n in enumerate(parameter.shape) if parameter.ndim == 2 and n <= max_side}
    return {
        "step": 0,
        "mean": torch.zeros_like(parameter),
        "square": torch.zeros_like(parameter),
        "statistics": {s: parameter.new_zeros(n, n) for s, n in sides.items()},
        "bases": {s: torch.eye(n, device=parameter.device) for s, n in sides.items()},
    }


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    step = state["step"] = state["step"] + 1
    rotated = gradient
    for side, basis in state["bases"].items():
        rotated = _along(side, rotated, basis)
    state["mean"].lerp_(rotated, 1 - _MOMENTUM)
    state["square"].mul_(_SQUARES).addcmul_(rotated, rotated, value=1 - _SQUARES)
    spread = (state["square"] / (1 - _SQUARES**step)).sqrt_().add_(1e-10)
    direction = state["mean"].div(spread).div_(1 - _MOMENTUM**step)
    for side, basis in state["bases"].items():
        direction = _along(side, direction, basis.T)

    if step % _STEPS_PER_STATISTIC == 0:
        for side, statistic in state["statistics"].items():
            rows = gradient.T if side else gradient
            statistic.addmm_(rows, rows.T, beta=_STATISTICS, alpha=1 - _STATISTICS)
    if step % _STEPS_PER_BASIS == 0 or step == _STEPS_PER_STATISTIC:
        for side in state["bases"]:
            _renew_basis(side, state)
    return direction


def _renew_basis(side: int, state: dict[str, Any]) -> None:
    """One step of orthogonal iteration. The moments move into the new basis."""
    old = state["bases"][side]
    image = state["statistics"][side] @ old
    image = image[:, (image * old).sum(0).argsort(descending=True)]
    new = state["bases"][side] = torch.linalg.qr(image).Q.contiguous()
    change = old.T @ new
    state["mean"] = _along(side, state["mean"], change)
    state["square"] = _along(side, state["square"], change.square())


def _along(side: int, matrix: Tensor, basis: Tensor) -> Tensor:
    return matrix @ basis if side else basis.T @ matrix
