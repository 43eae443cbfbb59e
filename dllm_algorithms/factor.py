"""Defines the rule under which more masks need more confidence (Fast-dLLM, arXiv 2505.22618)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("factor")
class Factor(Rule):
    """Reveals the n most confident masks, for the largest n with (n + 1)(1 - c) < `factor`.

    Here c is the lowest confidence among those n.
    """

    factor: float = option(0.75, 0)

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step)
        return ranking.largest((ranking.n + 1) * (1 - ranking.sort(step.confidence)) < self.factor)
