"""`tree.growth.grow` in Triton: a best-first search, with a request's frontier in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

IMPOSSIBLE = -1e4
"""The least that a step may score. A path that scores minus infinity could not be ordered."""
_IMPOSSIBLE = tl.constexpr(IMPOSSIBLE)


@triton.jit
def grow_best_first(
    bonus_tokens: tl.tensor,
    candidates: tl.tensor,
    log_probs: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    bonus_stride: int,
    slots: int,
    fanout: int,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    node, rank = tl.arange(0, NODES), tl.arange(0, RANKS)
    # frontier[i, j] scores the path through node i to candidate j of the next slot.
    frontier = tl.full([NODES, RANKS], -float("inf"), tl.float32)
    cell = node[:, None] * RANKS + rank[None, :]
    parent_of, depth_of = tl.zeros([NODES], tl.int32), tl.zeros([NODES], tl.int32)
    rank_of, children_of = tl.zeros([NODES], tl.int32), tl.zeros([NODES], tl.int32)
    score, depth, last = tl.zeros([], tl.float32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for new in range(1, WIDTH):
        is_open = (rank < K) & (depth < slots)
        row = log_probs + ((request * slots + depth) * K + last) * K
        steps = tl.load(row + rank, mask=is_open, other=0.0)
        steps = tl.where(steps > _IMPOSSIBLE, tl.minimum(steps, 0.0), _IMPOSSIBLE)
        paths = tl.where(is_open, score + steps, -float("inf"))
        frontier = tl.where(node[:, None] == new - 1, paths[None, :], frontier)

        score = tl.max(frontier)
        best = tl.min(tl.where(frontier == score, cell, NODES * RANKS))
        parent, last = best // RANKS, best % RANKS
        depth = tl.sum(tl.where(node == parent, depth_of, 0), 0) + 1
        parent_of = tl.where(node == new, parent, parent_of)
        depth_of = tl.where(node == new, depth, depth_of)
        rank_of = tl.where(node == new, last, rank_of)
        children_of += (node == parent).to(tl.int32)
        is_spent = (cell == best) | (children_of >= fanout)[:, None]
        frontier = tl.where(is_spent, -float("inf"), frontier)

    real, own = node < WIDTH, request * WIDTH + node
    drafted = candidates + (request * slots + depth_of - 1) * K + rank_of
    token_of = tl.load(drafted, mask=real & (node > 0), other=0)
    token_of = tl.where(node > 0, token_of, tl.load(bonus_tokens + request * bonus_stride))
    tl.store(tokens + own, token_of, mask=real)
    tl.store(parents + own, parent_of, mask=real)
    tl.store(depths + own, depth_of, mask=real)

    seen, above = node[:, None] == node[None, :], node
    for _ in range(tl.max(depth_of, 0)):
        above = tl.gather(parent_of, above, 0)
        seen |= above[:, None] == node[None, :]
    cells = ancestors + own[:, None] * WIDTH + node[None, :]
    tl.store(cells, seen, mask=real[:, None] & real[None, :])


def grow_triton(
    bonus_tokens: Tensor, candidates: Tensor, log_probs: Tensor, width: int, fanout: int
) -> tuple[Tensor, ...]:
    requests, slots, topk = candidates.shape
    tree = (
        *(bonus_tokens.new_empty(requests, width) for _ in range(3)),
        bonus_tokens.new_empty(requests, width, width, dtype=torch.bool),
    )
    lattice = candidates.contiguous(), log_probs.contiguous()
    ranks, nodes = triton.next_power_of_2(topk), triton.next_power_of_2(width)
    # The search is serial, and one warp reduces without a barrier.
    warps = max(1, min(8, nodes * max(nodes, ranks) // 4096))
    grow_best_first[requests,](
        bonus_tokens, *lattice, *tree, bonus_tokens.stride(0), slots, fanout, topk, ranks, width,
        nodes, num_warps=warps,
    )  # fmt: skip
    return tree
