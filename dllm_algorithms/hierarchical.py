"""Defines dInfer's rule, which relies on distant masks depending less on each other."""

import torch
from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("hierarchical")
class Hierarchical(Rule):
    """Reveals the best of each run of adjacent masks if above `low`, and any mask above `high`."""

    low: float = option(0.62, 0, 1)
    high: float = option(0.92, 0, 1)

    def choose(self, step: Step) -> Tensor:
        run = (~step.masked).cumsum(1)
        # At (n, i, j), this says whether position j is a mask in the same run as position i.
        is_in_run = (run.unsqueeze(2) == run.unsqueeze(1)) & step.masked.unsqueeze(1)
        best_of_run = torch.where(is_in_run, step.confidence.unsqueeze(1), -1).argmax(2)
        is_best = best_of_run == torch.arange(run.shape[1], device=run.device)
        return (is_best & (step.confidence > self.low)) | (step.confidence > self.high)
