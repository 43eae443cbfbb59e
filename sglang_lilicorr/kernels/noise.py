"""Draws whose Gumbel noise is a hash of a seed and the position, so that a drafter can see it.

A text is then a function of its seed alone, whatever is drafted. To spare a hash for each token,
a draw is two races: among `BINS` bins of tokens by their mass, and then inside the winning bin.
Likely tokens seldom share a bin, so a bin's noise is as good as its token's own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.hashing import gumbel
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.noise_triton import (
    BINS,
    GUMBEL_MEAN,
    draw_by_bin_triton,
    noise_of_triton,
)


@kernel
def draw_by_bin(probs: Tensor, positions: Tensor, rows: Tensor, seeds: Tensor) -> Tensor:
    """A token from each of these `rows` of contiguous `probs`, which need not sum to one."""
    if on_triton(probs):
        return draw_by_bin_triton(probs, positions, rows, seeds)
    return draw_by_bin_torch(probs, positions, rows, seeds)


@kernel
def noise_of(tokens: Tensor, starts: Tensor, seeds: Tensor, bins: Tensor) -> Tensor:
    """The noise, less its mean, that `tokens` [N, S, K] meet at S positions from `starts` on.

    Token t of request i races in bin `t % bins[i]`. Where that is 0, the noise is unknown.
    """
    if on_triton(tokens):
        return noise_of_triton(tokens, starts, seeds, bins)
    return noise_of_torch(tokens, starts, seeds, bins)


def draw_by_bin_torch(probs: Tensor, positions: Tensor, rows: Tensor, seeds: Tensor) -> Tensor:
    vocab = probs.shape[1]
    layers, rest = divmod(vocab, BINS)
    masses = probs[:, : vocab - rest].unflatten(1, (layers, BINS)).sum(1)
    masses += F.pad(probs[:, vocab - rest :], (0, BINS - rest))
    columns = torch.arange(BINS + layers + 1, device=probs.device)
    noise = gumbel(seeds, positions[rows], columns)
    bins = _race(masses[rows], noise[:, :BINS])
    members = bins + BINS * columns[: layers + 1]
    weights = probs[rows.unsqueeze(1), members.clamp(max=vocab - 1)] * (members < vocab)
    return members.gather(1, _race(weights, noise[:, BINS:]))[:, 0]


def noise_of_torch(tokens: Tensor, starts: Tensor, seeds: Tensor, bins: Tensor) -> Tensor:
    if not bins.any():
        return torch.zeros_like(tokens, dtype=torch.float32)
    slots, bins = tokens.shape[1], bins[:, None, None]
    positions = starts.unsqueeze(1) + torch.arange(slots, device=tokens.device)
    columns = (tokens % bins.clamp(min=1)).flatten(0, 1)
    noise = gumbel(seeds.repeat_interleave(slots), positions.flatten(), columns)
    return (noise.view_as(tokens) - GUMBEL_MEAN).float() * (bins > 0)


def _race(weights: Tensor, noise: Tensor) -> Tensor:
    return (weights.double().log() + noise).where(weights > 0, -torch.inf).argmax(1, keepdim=True)
