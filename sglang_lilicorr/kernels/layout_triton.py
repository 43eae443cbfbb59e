"""`drafting.layout.lay_out` in Triton: a program writes one node's token, position and mask row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


@triton.jit(do_not_specialize=["requests", "total_length"])
def lay_out_nodes(
    tree_tokens: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    requests: int,
    total_length: int,
    GROWN: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, node, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    before = tl.zeros([], tl.int64)
    for start in range(0, request, TILE):
        before += tl.sum(tl.load(lengths + start + lane, mask=start + lane < request, other=0), 0)

    # One more request, without nodes, stands for the slack that `total_length` leaves.
    is_real = request < requests
    length = tl.load(lengths + request, mask=is_real, other=0).to(tl.int64)
    length = tl.where(is_real, length, total_length - before)
    row = mask + (before + request * WIDTH) * WIDTH + node * (length + tl.where(is_real, WIDTH, 0))
    for start in range(0, length, TILE):
        tl.store(row + start + lane, lane >= 0, mask=start + lane < length)

    if is_real:
        grown, other = request * GROWN + node, tl.arange(0, NODES)
        seen = tl.load(ancestors + grown * GROWN + other, mask=other < WIDTH)
        tl.store(row + length + other, seen, mask=other < WIDTH)
        tl.store(tokens + request * WIDTH + node, tl.load(tree_tokens + grown))
        tl.store(positions + request * WIDTH + node, length + tl.load(depths + grown))


def lay_out_triton(
    tokens: Tensor, depths: Tensor, ancestors: Tensor, width: int, lengths: Tensor, total: int
) -> tuple[Tensor, ...]:
    requests, grown = tokens.shape
    inputs = (part.contiguous() for part in (tokens, depths, ancestors, lengths))
    layout = (
        tokens.new_empty(requests, width),
        tokens.new_empty(requests, width),
        tokens.new_empty((total + requests * width) * width, dtype=torch.bool),
    )
    nodes = triton.next_power_of_2(width)
    lay_out_nodes[requests + 1, width](*inputs, *layout, requests, total, grown, width, nodes, TILE)
    return layout
