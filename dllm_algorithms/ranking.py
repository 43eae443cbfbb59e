"""For rules that reveal the first n masks in some order."""

from typing import Literal

import torch
from torch import Tensor

from dllm_algorithms.rule import Step

Score = Literal["confidence", "margin", "entropy"]


class Ranking:
    """Each block's masks from the surest down, then its other positions. Ties go to the left."""

    def __init__(self, step: Step, by: Score = "confidence") -> None:
        score = -step.entropy if by == "entropy" else getattr(step, by)
        self._order = torch.where(step.masked, -score, torch.inf).argsort(dim=1, stable=True)
        self._masked = self.sort(step.masked)
        self.n = torch.arange(1, score.shape[1] + 1, device=score.device)

    def sort(self, values: Tensor) -> Tensor:
        return values.gather(1, self._order)

    def largest(self, passes: Tensor) -> Tensor:
        """The positions of the first n masks, for the largest n that `passes` [N, B]."""
        count = (self.n * (passes & self._masked)).amax(1, keepdim=True)
        return torch.empty_like(self._masked).scatter_(1, self._order, self.n <= count)
