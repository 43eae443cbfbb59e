"""The best mask of each run, since distant masks depend less on each other (dInfer)."""

import torch
from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("hierarchical")
class Hierarchical(Rule):
    low: float = option(0.62, 0, 1)
    high: float = option(0.92, 0, 1)

    def choose(self, step: Step) -> Tensor:
        run = (~step.masked).cumsum(1)
        mates = (run.unsqueeze(2) == run.unsqueeze(1)) & step.masked.unsqueeze(1)  # [N, B, B]
        leader = torch.where(mates, step.confidence.unsqueeze(1), -1).argmax(2)
        leads = leader == torch.arange(run.shape[1], device=run.device)
        return (leads & (step.confidence > self.low)) | (step.confidence > self.high)
