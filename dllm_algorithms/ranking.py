"""Ranks masks, for the rules that reveal the first n masks in some order."""

from typing import Literal

import torch
from torch import Tensor

from dllm_algorithms.rule import Step

Score = Literal["confidence", "margin", "entropy"]


class Ranking:
    """Orders each block's positions: its masks from the surest down, and then all others.

    Of two masks with equal scores, the left one comes first.
    """

    def __init__(self, step: Step, by: Score = "confidence") -> None:
        score = -step.entropy if by == "entropy" else getattr(step, by)
        self._order = torch.where(step.masked, -score, torch.inf).argsort(dim=1, stable=True)
        self._masked = self.sort(step.masked)
        self.n = torch.arange(1, score.shape[1] + 1, device=score.device)
        """[B]: the numbers 1 to B, which count the masks up to each rank."""

    def sort(self, values: Tensor) -> Tensor:
        """Put `values` [N, B] into the order of this ranking."""
        return values.gather(1, self._order)

    def largest(self, passes: Tensor) -> Tensor:
        """Select the first n masks, for the largest n at which `passes` [N, B] is true.

        `passes` is in the order of this ranking, and the result in the order of the block.
        """
        count = (self.n * (passes & self._masked)).amax(1, keepdim=True)
        return torch.empty_like(self._masked).scatter_(1, self._order, self.n <= count)
