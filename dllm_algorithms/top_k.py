"""Defines the rule that reveals a fixed number of masks in each step (LLaDA, Dream)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking, Score
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("top_k")
class TopK(Rule):
    """Reveals the `count` masks that rank best by `rank_by`."""

    count: int = option(1, 1)
    rank_by: Score = "confidence"

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step, self.rank_by)
        return ranking.largest(ranking.n <= self.count)
