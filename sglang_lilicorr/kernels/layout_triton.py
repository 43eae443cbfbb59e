"""`tree.layout.lay_out` in Triton: a program writes one node's token, position and mask row."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 256


@triton.jit
def lay_out_nodes(
    tree_tokens: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    lengths: tl.tensor,
    mask: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    SPANS_PREFIX: tl.constexpr,
    GROWN: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, node, other = tl.program_id(0), tl.program_id(1), tl.arange(0, NODES)
    length = tl.load(lengths + request).to(tl.int64)
    own, grown = request * WIDTH + node, request * GROWN + node
    row = own.to(tl.int64) * WIDTH
    if SPANS_PREFIX:
        row += (node + 1) * length
        for start in range(0, request, TILE):
            lane = start + tl.arange(0, TILE)
            row += WIDTH * tl.sum(tl.load(lengths + lane, mask=lane < request, other=0), 0)

    seen = tl.load(ancestors + grown * GROWN + other, mask=other < WIDTH)
    tl.store(mask + row + other, seen.to(tl.uint8), mask=other < WIDTH)
    tl.store(cells + own * WIDTH + other, row + other, mask=other < WIDTH)
    tl.store(tokens + own, tl.load(tree_tokens + grown))
    tl.store(positions + own, length + tl.load(depths + grown))


def lay_out_triton(
    tokens: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    width: int,
    lengths: Tensor,
    mask: Tensor,
    spans_prefix: bool,
) -> tuple[Tensor, ...]:
    requests, grown = tokens.shape
    inputs = (part.contiguous() for part in (tokens, depths, ancestors, lengths))
    layout = (
        tokens.new_empty(requests, width),
        tokens.new_empty(requests, width),
        tokens.new_empty(requests * width * width),
    )
    nodes = triton.next_power_of_2(width)
    lay_out_nodes[requests, width](*inputs, mask, *layout, spans_prefix, grown, width, nodes, TILE)
    return layout
