"""`tree.accept.accept` in Triton: a program finds one request's path and all that follows."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def accept_paths(
    tree_tokens: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    target_tokens: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    nodes: tl.tensor,
    tokens: tl.tensor,
    sources: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    last_nodes: tl.tensor,
    bonus_tokens: tl.tensor,
    GROWN: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, NODES)
    real, grown, first = node < WIDTH, request * GROWN + node, request * WIDTH
    token = tl.load(tree_tokens + grown, mask=real, other=0)
    parent = tl.load(parents + grown, mask=real, other=0)
    depth = tl.load(depths + grown, mask=real, other=0)
    both = real[:, None] & real[None, :]
    seen = tl.load(ancestors + grown[:, None] * GROWN + node[None, :], mask=both, other=0)

    is_twin = (token[:, None] == token[None, :]) & (parent[:, None] == parent[None, :])
    is_earlier = (node[None, :] < node[:, None]) & (node[None, :] > 0)
    repeats = tl.max((is_twin & is_earlier).to(tl.int32), 1) > 0
    wrong = ((token != tl.load(target_tokens + first + parent)) | repeats) & (node > 0)
    alive = real & (tl.max(((seen != 0) & wrong[None, :]).to(tl.int32), 1) == 0)

    length = tl.sum(alive.to(tl.int32), 0)
    path = tl.sum(tl.where(alive[None, :] & (depth[None, :] == node[:, None]), node[None, :], 0), 1)
    last = first + tl.max(path, 0)
    source = tl.load(slots + first + tl.where(node < length, path, node), mask=real)
    tl.store(nodes + first + node, path, mask=real)
    tl.store(tokens + first + node, tl.load(target_tokens + first + path), mask=real)
    tl.store(sources + first + node, source, mask=real)
    tl.store(lengths + request, length)
    tl.store(ends + request, tl.load(starts + request) + length)
    tl.store(last_nodes + request, last)
    tl.store(bonus_tokens + request, tl.load(target_tokens + last))


def accept_triton(
    tree: tuple[Tensor, ...], target_tokens: Tensor, slots: Tensor, starts: Tensor
) -> tuple[Tensor, ...]:
    requests, width = target_tokens.shape
    inputs = (part.contiguous() for part in (*tree, target_tokens, slots, starts))
    path = (
        *(slots.new_empty(requests, width) for _ in range(3)),
        slots.new_empty(requests, dtype=torch.int32),
        *(slots.new_empty(requests) for _ in range(3)),
    )
    accept_paths[requests,](*inputs, *path, tree[0].shape[1], width, triton.next_power_of_2(width))
    return path
