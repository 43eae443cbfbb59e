"""An unmasking rule from another package. `pip install` this folder, and the rule has its name."""

from torch import Tensor

from dllm_algorithms import Rule, Step, option, register


@register("left_to_right")
class LeftToRight(Rule):
    """The leftmost masks, and every mask after them up to the first doubtful one."""

    at_least: int = option(1, low=1)
    threshold: float = option(0.9, low=0, high=1)

    def choose(self, step: Step) -> Tensor:
        first = step.masked.cumsum(1) <= self.at_least
        doubtful = step.masked & ~first & (step.confidence <= self.threshold)
        return doubtful.cumsum(1) == 0
