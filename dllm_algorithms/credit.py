"""A threshold that favours tokens which earlier steps predicted too (arXiv 2510.06133)."""

import torch

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Reveal, Rule, Step


@register("credit")
class Credit(Rule):
    threshold: float = option(0.9, 0, 1)
    alpha: float = option(0.7, 0, 10)
    beta: float = option(0.8, 0, 1)
    gamma: float = option(0.2, 0, 10)

    def memory_size(self, block_size: int) -> int:
        """A step credits one token, and a block has at most B steps: B tokens and B gains."""
        return 2 * block_size

    def choose(self, step: Step) -> Reveal:
        earlier, gains = step.memory.chunk(2, dim=2)
        tokens = torch.cat([step.top.unsqueeze(2), earlier[..., :-1].long()], dim=2)
        p = step.probability(tokens)
        gains = torch.cat([p[..., :1] ** self.gamma, self.beta * gains[..., :-1]], dim=2)
        same = tokens.unsqueeze(3) == tokens.unsqueeze(2)
        credit = (same * gains.unsqueeze(2)).sum(3)

        # softmax(logits + alpha ln(1 + C)) is p (1 + C)^alpha, over a sum that only these change.
        boosted = p * (1 + credit) ** self.alpha
        total = 1 + ((boosted - p) / same.sum(3)).sum(2)
        best, at = torch.where(gains > 0, boosted, 0).max(2, keepdim=True)
        drawn_credit = ((tokens == step.picks.unsqueeze(2)) * gains).sum(2)
        drawn = step.confidence * (1 + drawn_credit) ** self.alpha
        return Reveal(
            where=torch.where(step.sampled, drawn, best.squeeze(2)) / total > self.threshold,
            tokens=tokens.gather(2, at).squeeze(2),
            memory=torch.cat([tokens.float(), gains], dim=2),
        )
