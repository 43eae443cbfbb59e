"""A made-up target at temperature 1, and drafters of any strength for it. Torch alone."""

from typing import NamedTuple

import torch

from sglang_lilicorr.kernels.noise import BINS, draw_by_bin, noise_of
from sglang_lilicorr.tree.accept import accept
from sglang_lilicorr.tree.calibration import Calibration, Edges
from sglang_lilicorr.tree.growth import grow


class Markov(NamedTuple):
    """A token's logits depend on its position and on the token before it."""

    target: torch.Tensor
    """[positions, V, V] probabilities. The first `topk` tokens are the candidates."""
    drafter: torch.Tensor
    topk: int
    slots: int

    @classmethod
    def make(cls, error, sharpness=3.0, positions=256, vocab=12, topk=8, slots=7):
        """`error` is the spread of the drafter's logits about the target's."""
        logits = sharpness * torch.randn(positions, vocab, vocab)
        logits[..., topk:] -= sharpness
        guessed = logits + error * torch.randn_like(logits)
        return cls(logits.softmax(-1), guessed.softmax(-1), topk, slots)

    def calibration(self):
        return Calibration(self.slots, self.slots, self.topk, has_lookup=False)

    def step(self, calibration, last, starts, seeds, width, fanout, sees_noise=True):
        """Draft after the tokens `last`, which stand at `starts`. Return the edges and the path."""
        places = (starts[:, None] + torch.arange(self.slots)) % len(self.target)
        steps = self.drafter[places, : self.topk, : self.topk].log()
        steps[:, 0] = self.drafter[places[:, 0], last, None, : self.topk].log()
        tokens = torch.arange(self.topk).expand(len(last), self.slots, -1)
        noise = noise_of(tokens, starts, seeds, torch.full_like(seeds, BINS * sees_noise))
        features = torch.tensor([1.0, 0.0]).expand(len(last), -1)
        edges = Edges(tokens, steps, torch.zeros_like(noise), noise, features)
        tree = grow(last, calibration.apply(edges), width, fanout)
        positions = (starts[:, None] + tree.depths).flatten()
        probs = self.target[positions % len(self.target), tree.tokens.flatten()]
        drawn = draw_by_bin(
            probs, positions, torch.arange(len(probs)), seeds.repeat_interleave(width)
        )
        return edges, accept(tree, drawn.view(-1, width), tree.tokens, starts)

    def by_rejection(self, last, starts, width):
        """Tokens a verify of a chain that is sampled from the candidates, in expectation."""
        alive, total = torch.eye(self.target.shape[1])[last], 1.0
        for slot in range(width - 1):
            places = (starts + slot) % len(self.target)
            proposal = self.drafter[places].clone()
            proposal[..., self.topk :] = 0
            kept = torch.minimum(proposal / proposal.sum(-1, keepdim=True), self.target[places])
            alive = (alive.unsqueeze(1) @ kept)[:, 0]
            total += alive.sum(1).mean().item()
        return total
