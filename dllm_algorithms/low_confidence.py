"""Defines the rule with a fixed threshold of confidence (Fast-dLLM, arXiv 2505.22618)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("low_confidence")
class LowConfidence(Rule):
    """Reveals every mask whose token has a probability above `threshold`."""

    threshold: float = option(0.95, 0, 1)

    def choose(self, step: Step) -> Tensor:
        return step.confidence > self.threshold
