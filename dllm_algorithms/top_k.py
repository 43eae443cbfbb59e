"""A fixed number of masks a step (LLaDA, Dream)."""

from torch import Tensor

from dllm_algorithms.options import option
from dllm_algorithms.ranking import Ranking, Score
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Rule, Step


@register("top_k")
class TopK(Rule):
    count: int = option(1, 1)
    rank_by: Score = "confidence"

    def choose(self, step: Step) -> Tensor:
        ranking = Ranking(step, self.rank_by)
        return ranking.largest(ranking.n <= self.count)
