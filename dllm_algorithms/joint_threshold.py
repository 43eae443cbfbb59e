"""Reveals early and corrects later. It needs a model trained to edit (LLaDA2.1)."""

import torch
from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("joint_threshold")
class JointThreshold(Rule):
    threshold: float = option(0.5, 0, 1)
    edit_threshold: float = option(0.0, 0, 1)
    max_post_edit_steps: int = option(16, 0, 1024)
    penalty_lambda: float = option(0.0, 0)

    edits = True

    def choose(self, step: Step) -> Tensor:
        reveals = step.confidence > self.threshold
        return torch.where(step.masked, reveals, step.confidence > self.edit_threshold)

    def steps_without_masks(self) -> int:
        return self.max_post_edit_steps

    def logit_offsets(self, tokens: Tensor) -> tuple[Tensor, Tensor] | None:
        """A position is discouraged from repeating the one before it in the block."""
        if not self.penalty_lambda:
            return None
        has_left = torch.arange(tokens.shape[1], device=tokens.device) > 0
        return tokens.roll(1, dims=1), (has_left * -float(self.penalty_lambda)).expand_as(tokens)
