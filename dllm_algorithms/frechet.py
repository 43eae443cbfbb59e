"""As many masks as are jointly likelier than any rival, by a bound (arXiv 2606.02955)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("frechet")
class Frechet(Rule):
    delta: float = option(0.25, 0, 1)

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step)
        doubt = 1 - ranking.sort(step.confidence)
        # All n are right with a probability of at least c(1) + ... + c(n) - (n - 1).
        return ranking.largest((1 - doubt.cumsum(1)).clamp(min=0) - doubt > self.delta)
