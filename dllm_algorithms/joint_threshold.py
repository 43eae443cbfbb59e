"""Defines LLaDA2.1's rule, which reveals early and corrects later."""

import torch
from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("joint_threshold")
class JointThreshold(Rule):
    """Reveals each mask above `threshold`, and rewrites each token above `edit_threshold`.

    A full block may take `max_post_edit_steps` more steps. The model must be trained to edit.
    """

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
        """Take `penalty_lambda` off the logit of the token to the left, to discourage repeats."""
        if not self.penalty_lambda:
            return None
        has_left = torch.arange(tokens.shape[1], device=tokens.device) > 0
        left_tokens = tokens.roll(1, dims=1)
        offsets = has_left * -float(self.penalty_lambda)
        return left_tokens, offsets.expand_as(tokens)
