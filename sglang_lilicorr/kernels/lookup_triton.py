"""`tree.lookup` in Triton. The search reads a request's committed tokens and no further."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
SEARCHERS = 32
_PLACES = tl.constexpr(2**26)  # A match is ranked by length * _PLACES + its last position.

UNLIKELY = -100.0
"""The least that a grafted step scores, so that only a barred one is impossible."""
_UNLIKELY = tl.constexpr(UNLIKELY)


@triton.jit
def search_context(
    slot_tokens: tl.tensor,
    slot_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    ranks: tl.tensor,
    table_stride: int,
    LONGEST: tl.constexpr,
    TILE: tl.constexpr,
    SEARCHERS: tl.constexpr,
) -> None:
    request, searcher, back = tl.program_id(0), tl.program_id(1), tl.arange(0, LONGEST)
    slots = slot_table + tl.load(rows + request).to(tl.int64) * table_stride
    length = tl.load(lengths + request).to(tl.int32)
    suffix = tl.load(slot_tokens + tl.load(slots + length - back, mask=back <= length, other=0))
    best = tl.zeros([], tl.int32)
    for start in range(searcher * TILE, length, SEARCHERS * TILE):
        end = start + tl.arange(0, TILE)
        place = end[:, None] - back[None, :]
        inside = (place >= 0) & (end < length)[:, None]
        tokens = tl.load(slot_tokens + tl.load(slots + place, mask=inside, other=0))
        matched = tl.min(tl.where(inside & (tokens == suffix[None, :]), LONGEST, back[None, :]), 1)
        best = tl.maximum(best, tl.max(tl.where(end < length, matched * _PLACES + end, 0), 0))
    tl.store(ranks + request * SEARCHERS + searcher, best)


@triton.jit
def copy_continuation(
    slot_tokens: tl.tensor,
    slot_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    matched: tl.tensor,
    table_stride: int,
    REACH: tl.constexpr,
    DEPTHS: tl.constexpr,
    SEARCHERS: tl.constexpr,
) -> None:
    request, depth = tl.program_id(0), tl.arange(0, DEPTHS)
    slots = slot_table + tl.load(rows + request).to(tl.int64) * table_stride
    best = tl.max(tl.load(ranks + request * SEARCHERS + tl.arange(0, SEARCHERS)), 0)
    end = best % _PLACES
    place = end + 1 + depth % tl.maximum(tl.load(lengths + request) - end, 1)
    following = tl.load(slot_tokens + tl.load(slots + place))
    tl.store(tokens + request * REACH + depth, following, mask=depth < REACH)
    tl.store(matched + request, best // _PLACES)


@triton.jit
def graft_slot(
    candidates: tl.tensor,
    log_probs: tl.tensor,
    found: tl.tensor,
    matched: tl.tensor,
    new_candidates: tl.tensor,
    new_log_probs: tl.tensor,
    slots: int,
    bias: float,
    per_log_length: float,
    per_log_agreement: float,
    per_log_doubt: float,
    past_the_block: float,
    K: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    request, slot, rank = tl.program_id(0), tl.program_id(1), tl.arange(0, RANKS)
    own, old = request * tl.num_programs(1) + slot, request * slots + slot
    length, token = tl.load(matched + request), tl.load(found + own)
    drafted, follows = (rank < K) & (slot < slots), (rank < K) & (slot < slots) & (slot > 0)
    tokens = tl.load(candidates + old * K + rank, mask=drafted, other=0)
    both = drafted[:, None] & drafted[None, :]
    steps = tl.load(log_probs + (old * K + rank[:, None]) * K + rank[None, :], mask=both, other=0.0)
    steps = tl.where(both, tl.where(steps > _UNLIKELY, steps, _UNLIKELY), -float("inf"))

    previous = tl.load(candidates + (old - 1) * K + rank, mask=follows, other=-1)
    came_from = follows & (previous == tl.load(found + own - 1, mask=slot > 0, other=0))
    shares = tl.where(tl.sum(came_from.to(tl.int32), 0) > 0, came_from, rank < K).to(tl.float32)
    probs = tl.sum(shares[:, None] * tl.exp(steps), 0) / tl.sum(shares, 0)
    same = drafted & (tokens == token) & (length > 0)
    agreement = tl.minimum(tl.sum(tl.where(same, probs, 0.0), 0), 1.0)

    opinion = per_log_agreement * tl.log(agreement + 0.01)
    opinion += per_log_doubt * tl.log(1.01 - agreement)
    odds = bias + per_log_length * tl.log(tl.maximum(length + slot, 1).to(tl.float32))
    trust = tl.where(
        length > 0, tl.sigmoid(odds + tl.where(slot < slots, opinion, past_the_block)), 0.0
    )
    probs = tl.where(rank == K, trust, probs * (1 - trust) / tl.maximum(1 - agreement, 1e-4))
    is_open = tl.where(rank == K, length > 0, drafted & ~same)
    row = tl.where(is_open, tl.maximum(tl.log(tl.maximum(probs, 1e-37)), _UNLIKELY), -float("inf"))

    steps = tl.where(((rank == K) | (slot == 0))[:, None], row[None, :], steps)
    real, cells = rank <= K, (own * (K + 1) + rank[:, None]) * (K + 1) + rank[None, :]
    tl.store(new_log_probs + cells, steps, mask=real[:, None] & real[None, :])
    tl.store(new_candidates + own * (K + 1) + rank, tl.where(rank == K, token, tokens), mask=real)


def find_triton(
    slot_tokens: Tensor, slot_table: Tensor, rows: Tensor, lengths: Tensor, reach: int, longest: int
) -> tuple[Tensor, Tensor]:
    requests, stride = len(rows), slot_table.stride(0)
    ranks = rows.new_empty(requests, SEARCHERS, dtype=torch.int32)
    context = slot_tokens, slot_table, rows.contiguous(), lengths.contiguous(), ranks
    match = slot_tokens.new_empty(requests, reach), slot_tokens.new_empty(requests)
    search_context[requests, SEARCHERS](*context, stride, longest, TILE, SEARCHERS)
    depths = triton.next_power_of_2(reach)
    copy_continuation[requests,](*context, *match, stride, reach, depths, SEARCHERS, num_warps=1)
    return match


def graft_triton(
    lattice: tuple[Tensor, ...], match: tuple[Tensor, ...], weights: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    (requests, slots, topk), reach = lattice[0].shape, match[0].shape[1]
    inputs = (part.contiguous() for part in (*lattice, *match))
    grafted = (
        lattice[0].new_empty(requests, reach, topk + 1),
        lattice[1].new_empty(requests, reach, topk + 1, topk + 1),
    )
    ranks = triton.next_power_of_2(topk + 1)
    graft_slot[requests, reach](*inputs, *grafted, slots, *weights, topk, ranks, num_warps=1)
    return grafted
