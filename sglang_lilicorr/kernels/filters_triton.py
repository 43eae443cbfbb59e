"""`truncate` and `draw_by_rank` in Triton: a program takes one row, and needs no other memory.

Positive floats order as their bits do. So the probability at a rank is found by narrowing a range
of bits, with several pivots to each pass over the row.
"""

import triton
import triton.language as tl
from torch import Tensor

from sglang_lilicorr.kernels.hashing_triton import gumbel, hash_of, start_hash

TILE = 1024
PIVOTS = 8
WARPS = 16
_TOP = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _load_bits(row: tl.tensor, tokens: tl.tensor, vocab: int) -> tl.tensor:
    probs = tl.load(row + tokens, mask=tokens < vocab, other=0.0)
    return tl.where(probs > 0, probs, 0.0).to(tl.int32, bitcast=True)  # NaN counts as zero.


@triton.jit
def _prob(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _least_kept(
    row: tl.tensor,
    vocab: int,
    most: tl.tensor,
    top_p: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    above: tl.tensor,
    mass: tl.tensor,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tl.tensor:
    """The least value from `low` on, above which are under `most` tokens of at most `top_p`.

    `high` is one such value, with `above` tokens of that `mass` above it. Returns the same three.
    """
    while low < high:
        steps = (high - low).to(tl.int64) * tl.arange(0, PIVOTS) // PIVOTS
        pivots = (low + steps.to(tl.int32))[:, None]
        counts, masses = tl.zeros([PIVOTS, TILE], tl.int32), tl.zeros([PIVOTS, TILE], tl.float32)
        next_down, next_up = counts, counts + _TOP
        for start in range(0, vocab, TILE):
            bits = _load_bits(row, start + tl.arange(0, TILE), vocab)[None, :]
            is_above = bits > pivots
            counts += is_above.to(tl.int32)
            masses += tl.where(is_above, _prob(bits), 0.0)
            next_down = tl.maximum(next_down, tl.where(is_above, 0, bits))
            next_up = tl.minimum(next_up, tl.where(is_above, bits, _TOP))
        count, weight, value = tl.sum(counts, 1), tl.sum(masses, 1), tl.max(next_down, 1)
        is_kept = (count < most) & (weight <= top_p) & (value >= low)
        high = tl.min(tl.where(is_kept, value, high), 0)
        above = tl.max(tl.where(is_kept, count, above), 0)
        mass = tl.max(tl.where(is_kept, weight, mass), 0)
        low = tl.max(tl.where(is_kept, low, tl.min(next_up, 1)), 0)
    return high, above, mass


@triton.jit
def _cut(
    row: tl.tensor,
    vocab: int,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tl.tensor:
    """The greatest value, the least that is kept, the tokens above that, and its most ties."""
    peaks = tl.zeros([TILE], tl.int32)
    for start in range(0, vocab, TILE):
        peaks = tl.maximum(peaks, _load_bits(row, start + tl.arange(0, TILE), vocab))
    peak, zero = tl.max(peaks, 0), tl.zeros([], tl.int32)
    floor = tl.maximum(_prob(peak) * min_p, (1 - top_p) / (2 * vocab))
    low = tl.maximum(floor.to(tl.int32, bitcast=True), 1)
    top_k, top_p = tl.minimum(top_k, vocab).to(tl.int32), tl.where(top_p < 1, top_p, 2.0)
    least, above, mass = _least_kept(
        row, vocab, top_k, top_p, low, peak, zero, _prob(zero), TILE, PIVOTS
    )
    fit = tl.minimum((top_p - mass) / tl.maximum(_prob(least), 1e-37), vocab).to(tl.int32)
    return peak, least, above, tl.minimum(top_k - above, fit + 1)


@triton.jit
def truncate_rows(
    probs: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    vocab: int,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    row = probs + own * vocab
    top_k, top_p, min_p = tl.load(top_ks + own), tl.load(top_ps + own), tl.load(min_ps + own)
    _, least, _, ties = _cut(row, vocab, top_k, top_p, min_p, TILE, PIVOTS)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        bits = _load_bits(row, tokens, vocab)
        is_tie = (bits == least).to(tl.int32)
        is_kept = (bits > least) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties))
        tl.store(row + tokens, tl.where(is_kept, _prob(bits), 0.0), mask=tokens < vocab)
        ties -= tl.sum(is_tie, 0)


@triton.jit
def draw_rows(
    probs: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    seeds: tl.tensor,
    drawn: tl.tensor,
    vocab: int,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> None:
    """Only a rank whose noise beats that of all before it can win, and few of them do."""
    own, lane = tl.load(rows + tl.program_id(0)), tl.arange(0, TILE)
    row, seed = probs + own * vocab, tl.load(seeds + tl.program_id(0))
    top_k, top_p, min_p = tl.load(top_ks + own), tl.load(top_ps + own), tl.load(min_ps + own)
    value, least, ranks, most_ties = _cut(row, vocab, top_k, top_p, min_p, TILE, PIVOTS)
    ties = tl.zeros([TILE], tl.int32)
    for start in range(0, vocab, TILE):
        ties += (_load_bits(row, start + lane, vocab) == least).to(tl.int32)
    ranks += tl.minimum(tl.sum(ties, 0), most_ties)

    above, record = tl.zeros([], tl.int32), tl.full([], -1, tl.int64)
    state = start_hash(seed, tl.load(positions + own))
    best, best_value, best_tie = tl.full([], -float("inf"), tl.float64), value, above
    for start in range(0, ranks, TILE):
        hashes = tl.where(start + lane < ranks, hash_of(state, start + lane), -1)
        while tl.max(hashes, 0) > record:
            rank = tl.min(tl.where(hashes > record, start + lane, _TOP), 0)
            record = hash_of(state, rank)
            noise = gumbel(record)
            if tl.log(_prob(value).to(tl.float64)) + noise > best:
                mass = tl.zeros([], tl.float32)
                value, above, mass = _least_kept(
                    row, vocab, rank + 1, mass + 2, least, value, above, mass, TILE, PIVOTS
                )
                score = tl.log(_prob(value).to(tl.float64)) + noise
                if score > best:
                    best, best_value, best_tie = score, value, rank - above

    tokens = tl.zeros([TILE], tl.int32)
    for start in range(0, vocab, TILE):
        is_tie = (_load_bits(row, start + lane, vocab) == best_value).to(tl.int32)
        is_drawn = (is_tie > 0) & (tl.cumsum(is_tie, 0) == best_tie + 1)
        tokens += tl.where(is_drawn, start + lane, 0)
        best_tie -= tl.sum(is_tie, 0)
    tl.store(drawn + tl.program_id(0), tl.sum(tokens, 0))


def truncate_triton(probs: Tensor, *filters: Tensor) -> None:
    own = (part.contiguous() for part in filters)
    truncate_rows[len(probs),](probs, *own, probs.shape[1], TILE, PIVOTS, num_warps=WARPS)


def draw_by_rank_triton(probs: Tensor, *others: Tensor) -> Tensor:
    drawn = others[-1].new_empty(len(others[-1]))
    inputs = (part.contiguous() for part in (probs, *others))
    draw_rows[len(drawn),](*inputs, drawn, probs.shape[1], TILE, PIVOTS, num_warps=WARPS)
    return drawn
