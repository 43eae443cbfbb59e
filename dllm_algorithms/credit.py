"""Defines the rule that favours tokens which earlier steps predicted too (arXiv 2510.06133)."""

import torch

from dllm_algorithms.options import option
from dllm_algorithms.registry import register
from dllm_algorithms.rule import Reveal, Rule, Step


@register("credit")
class Credit(Rule):
    """Reveals each mask whose probability exceeds `threshold`, after a boost by its credit.

    At every step, a position's credits are multiplied by `beta`, and its top token gains its
    probability to the power `gamma`. A credit C adds `alpha` * ln(1 + C) to that token's logit.
    """

    threshold: float = option(0.9, 0, 1)
    alpha: float = option(0.7, 0, 10)
    beta: float = option(0.8, 0, 1)
    gamma: float = option(0.2, 0, 10)

    def memory_size(self, block_size: int) -> int:
        """Keep a token and its gain for each step. A block of B positions has at most B steps."""
        return 2 * block_size

    def choose(self, step: Step) -> Reveal:
        # Each position's history lists its top tokens and their gains, with the latest first.
        earlier_tokens, gains = step.memory.chunk(2, dim=2)
        tokens = torch.cat([step.top.unsqueeze(2), earlier_tokens[..., :-1].long()], dim=2)
        probs = step.probability(tokens)
        gains = torch.cat([probs[..., :1] ** self.gamma, self.beta * gains[..., :-1]], dim=2)
        is_same = tokens.unsqueeze(3) == tokens.unsqueeze(2)
        credit = (is_same * gains.unsqueeze(2)).sum(3)

        # softmax(logits + alpha ln(1 + C)) is p (1 + C)^alpha, divided by its sum over all tokens.
        # Only the credited tokens move that sum away from 1, and each must count just once.
        boosted = probs * (1 + credit) ** self.alpha
        total = 1 + ((boosted - probs) / is_same.sum(3)).sum(2)
        best, best_index = torch.where(gains > 0, boosted, 0).max(2, keepdim=True)
        drawn_credit = ((tokens == step.picks.unsqueeze(2)) * gains).sum(2)
        drawn = step.confidence * (1 + drawn_credit) ** self.alpha
        confidence = torch.where(step.sampled, drawn, best.squeeze(2)) / total
        return Reveal(
            where=confidence > self.threshold,
            tokens=tokens.gather(2, best_index).squeeze(2),
            memory=torch.cat([tokens.float(), gains], dim=2),
        )
