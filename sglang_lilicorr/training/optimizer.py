"""SOAP (arXiv 2409.11321) is AdamW in the eigenbasis of each matrix's gradient statistics.

A drafter's inputs and outputs are the target's, whose channels are strongly correlated, and plain
AdamW is slow on those. torch's Muon would serve too, but it multiplies in bfloat16, which most CPUs
emulate.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.99
_STATISTIC_DECAY = 0.95
_STEPS_PER_STATISTIC = 4
_STEPS_PER_BASIS = 24


class SoapState(TypedDict):
    """Holds what SOAP remembers of one tensor. A side is 0 for its rows and 1 for its columns."""

    step: int
    mean: Tensor
    """Adam's first moment, in the eigenbasis."""
    square: Tensor
    """Adam's second moment, in the eigenbasis."""
    statistics: dict[int, Tensor]
    """For each side, a moving average of the gradient times its transpose."""
    bases: dict[int, Tensor]
    """For each side, an estimate of that statistic's eigenvectors."""


class Soap(torch.optim.Optimizer):
    """The SOAP optimiser.

    Only the sides of matrices are rotated, and only those up to `max_side` long.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float,
        max_side: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is that of each step's rotations. The state is always float32."""
        self._dtype = dtype
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "max_side": max_side})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(_first_state(parameter, group["max_side"]))
                if parameter.ndim == 2:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                direction = _direction(parameter.grad, state, self._dtype)
                parameter.sub_(direction, alpha=group["lr"])


def _first_state(parameter: Tensor, max_side: int) -> SoapState:
    shape = parameter.shape if parameter.ndim == 2 else ()
    sizes = {side: size for side, size in enumerate(shape) if size <= max_side}
    return {
        "step": 0,
        "mean": torch.zeros_like(parameter),
        "square": torch.zeros_like(parameter),
        "statistics": {side: parameter.new_zeros(size, size) for side, size in sizes.items()},
        "bases": {side: torch.eye(size, device=parameter.device) for side, size in sizes.items()},
    }


def _direction(gradient: Tensor, state: SoapState, dtype: torch.dtype) -> Tensor:
    """Take Adam's step in the eigenbasis, and return it in the tensor's own basis."""
    step = state["step"] = state["step"] + 1
    bases = {side: basis.to(dtype) for side, basis in state["bases"].items()}
    rotated = gradient
    for side, basis in bases.items():
        rotated = _rotate(side, rotated.to(dtype), basis)
    rotated = rotated.float()
    state["mean"].lerp_(rotated, 1 - _MEAN_DECAY)
    state["square"].mul_(_SQUARE_DECAY).addcmul_(rotated, rotated, value=1 - _SQUARE_DECAY)
    spread = (state["square"] / (1 - _SQUARE_DECAY**step)).sqrt_().add_(1e-10)
    direction = state["mean"].div(spread).div_(1 - _MEAN_DECAY**step)
    for side, basis in bases.items():
        direction = _rotate(side, direction.to(dtype), basis.T)

    if step % _STEPS_PER_STATISTIC == 0:
        for side, statistic in state["statistics"].items():
            rows = gradient.T if side else gradient
            statistic.addmm_(rows, rows.T, beta=_STATISTIC_DECAY, alpha=1 - _STATISTIC_DECAY)
    # The bases start as the identity, so they are also renewed as soon as there is a statistic.
    if step % _STEPS_PER_BASIS == 0 or step == _STEPS_PER_STATISTIC:
        for side in state["bases"]:
            _renew_basis(side, state)
    return direction


def _renew_basis(side: int, state: SoapState) -> None:
    """Take one step of orthogonal iteration, and move the moments into the new basis."""
    old = state["bases"][side]
    image = state["statistics"][side] @ old
    eigenvalues = (image * old).sum(0)
    image = image[:, eigenvalues.argsort(descending=True)]
    new = state["bases"][side] = torch.linalg.qr(image).Q.contiguous()
    change = old.T @ new
    state["mean"] = _rotate(side, state["mean"], change)
    state["square"] = _rotate(side, state["square"], change.square())


def _rotate(side: int, matrix: Tensor, basis: Tensor) -> Tensor:
    """Express one side of the matrix in the basis, whose vectors are its columns."""
    return matrix @ basis if side else basis.T @ matrix
