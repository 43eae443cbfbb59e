"""Defines the rule that bounds the dependence among the revealed masks (arXiv 2505.24857)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking, Score
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("entropy_bounded")
class EntropyBounded(Rule):
    """Reveals the best-ranked masks whose entropies, but for the largest, fit into `gamma`."""

    gamma: float = option(0.1, 0)
    rank_by: Score = "confidence"

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step, self.rank_by)
        entropy = ranking.sort(step.entropy)
        dependence_bound = entropy.cumsum(1) - entropy.cummax(1).values
        return ranking.largest(dependence_bound <= self.gamma)
