"""`kernels.noise` in Triton. A draw reads its row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_lilicorr.kernels.hashing_triton import gumbel, hash_of, start_hash

BINS = 512
GUMBEL_MEAN = 0.5772156649
"""Of Gumbel noise."""
LAYERS = 16
_MEAN = tl.constexpr(GUMBEL_MEAN)


@triton.jit
def _race(weights: tl.tensor, state: tl.tensor, columns: tl.tensor) -> tl.tensor:
    scores = tl.log(tl.maximum(weights.to(tl.float64), 1e-45)) + gumbel(hash_of(state, columns))
    return tl.argmax(tl.where(weights > 0, scores, -float("inf")), 0)


@triton.jit
def draw_bins(
    probs: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    seeds: tl.tensor,
    drawn: tl.tensor,
    vocab: int,
    BINS: tl.constexpr,
    LAYERS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    own, bins = tl.load(rows + tl.program_id(0)), tl.arange(0, BINS)
    row, masses = probs + own * vocab, tl.zeros([LAYERS, BINS], tl.float32)
    state = start_hash(tl.load(seeds + tl.program_id(0)), tl.load(positions + own))
    for start in range(0, vocab, LAYERS * BINS):
        tokens = start + tl.arange(0, LAYERS)[:, None] * BINS + bins[None, :]
        masses += tl.load(row + tokens, mask=tokens < vocab, other=0.0)
    winner, layers = _race(tl.sum(masses, 0), state, bins), tl.arange(0, MEMBERS)
    members = winner + layers * BINS
    weights = tl.load(row + members, mask=members < vocab, other=0.0)
    tl.store(drawn + tl.program_id(0), winner + _race(weights, state, BINS + layers) * BINS)


@triton.jit
def noise_slots(
    tokens: tl.tensor,
    starts: tl.tensor,
    seeds: tl.tensor,
    bins: tl.tensor,
    noise: tl.tensor,
    K: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    request, slot, rank = tl.program_id(0), tl.program_id(1), tl.arange(0, RANKS)
    cells, count = (request * tl.num_programs(1) + slot) * K + rank, tl.load(bins + request)
    state = start_hash(tl.load(seeds + request), tl.load(starts + request) + slot)
    columns = tl.load(tokens + cells, mask=rank < K, other=0) % tl.maximum(count, 1)
    values = gumbel(hash_of(state, columns)).to(tl.float32) - _MEAN
    tl.store(noise + cells, tl.where(count > 0, values, 0.0), mask=rank < K)


def draw_by_bin_triton(probs: Tensor, *others: Tensor) -> Tensor:
    drawn, vocab = others[-1].new_empty(len(others[-1])), probs.shape[1]
    inputs = (part.contiguous() for part in (probs, *others))
    members = triton.next_power_of_2(vocab // BINS + 1)
    draw_bins[len(drawn),](*inputs, drawn, vocab, BINS, LAYERS, members, num_warps=16)
    return drawn


def noise_of_triton(tokens: Tensor, *others: Tensor) -> Tensor:
    (requests, slots, topk), noise = tokens.shape, tokens.new_empty(tokens.shape, dtype=torch.float)
    inputs = (part.contiguous() for part in (tokens, *others))
    noise_slots[requests, slots](*inputs, noise, topk, triton.next_power_of_2(topk), num_warps=1)
    return noise
