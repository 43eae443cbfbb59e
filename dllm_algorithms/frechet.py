"""Defines the rule that is based on the Frechet bound of a joint probability (arXiv 2606.02955)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("frechet")
class Frechet(Rule):
    """Reveals the most masks whose tokens are jointly likelier than any rival, by `delta`."""

    delta: float = option(0.25, 0, 1)

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step)
        doubt = 1 - ranking.sort(step.confidence)
        # All n are right with a probability of at least 1 minus the sum of their doubts. Any rival
        # differs in some token, so its probability is at most the largest doubt, which is the last.
        joint_lower_bound = (1 - doubt.cumsum(1)).clamp(min=0)
        return ranking.largest(joint_lower_bound - doubt > self.delta)
