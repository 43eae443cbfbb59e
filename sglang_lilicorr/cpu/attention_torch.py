"""Implements the attention kernel's torch twin, for float16 and for machines without a compiler.

A request with L cached and W new tokens costs W x (L + W). Requests of equal W and similar L run as
one padded batch, which is called a group.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.cpu.sequences import Sequences, Visibility
from sglang_lilicorr.kernels.launch import kernel


class Group(NamedTuple):
    """G requests with W new tokens each, which run as one padded batch."""

    tokens: Tensor
    """[G * W]: the group's rows in the flat batch."""
    slots: Tensor
    """[G, keys]: the KV slots that each request reads."""
    bias: Tensor
    """[G, 1, W, keys]: 0 where a token sees a key, and minus infinity elsewhere."""


@kernel
def plan(
    sequences: Sequences, visibility: Visibility, slot_map: Tensor | None, dtype: torch.dtype
) -> list[Group]:
    """Divide the requests into groups, and work out each group's KV slots and mask."""
    req_to_token, (rows, cached, counts), mask = sequences
    ends = cached + counts
    first_token = counts.cumsum(0) - counts
    groups = []
    for members in _group_requests(counts.tolist(), ends.tolist()):
        index = torch.tensor(members)
        start = cached[index, None, None]
        end = ends[index, None, None]
        token = torch.arange(int(counts[members[0]]))[:, None]
        first_key = max(int(start.min()) - visibility.window, 0) if visibility.window >= 0 else 0
        key = torch.arange(first_key, int(end.max()))

        visible = (key < end).repeat(1, len(token), 1)
        query_position = start + token
        key_position = key
        if mask is not None:
            node = (key - start).clamp(0, len(token) - 1)
            visible &= (key < start) | mask[index[:, None, None], token, node].bool()
            # A tree's node is positioned by its depth, which is the number of its ancestors.
            depths = mask[index, : len(token), : len(token)].tril(-1).sum(-1)
            query_position = start + depths.unsqueeze(2)
            node_position = start + depths.unsqueeze(1).gather(2, node)
            key_position = torch.where(key < start, key, node_position)
        elif visibility.causal:
            visible &= key <= start + token
        if visibility.window >= 0:
            visible &= key_position >= query_position - visibility.window
        if visibility.chunk:
            visible &= key_position // visibility.chunk == query_position // visibility.chunk

        # Padding repeats the request's last slot. An unwritten slot might hold NaN, which a
        # weight of zero would not cancel.
        slots = req_to_token[rows[index, None], key.minimum(end[:, 0] - 1)].long()
        bias = torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)
        groups.append(
            Group(
                tokens=(first_token[index, None] + token.T).flatten(),
                slots=slots if slot_map is None else slot_map[slots],
                bias=bias.unsqueeze(1),
            )
        )
    return groups


def _group_requests(counts: list[int], ends: list[int]) -> list[list[int]]:
    """Group the requests that have equally many new tokens and a similar length.

    Each is at least half as long as its group's longest, so padding at most doubles its work.
    """
    groups: list[list[int]] = []
    for i in sorted(range(len(ends)), key=lambda i: (counts[i], -ends[i])):
        longest = groups[-1][0] if groups else None
        if longest is not None and counts[longest] == counts[i] and 2 * ends[i] >= ends[longest]:
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups


@kernel
def attend(
    groups: list[Group],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Return the attention [T, heads, D] of `queries` over the caches [slots, KV heads, D]."""
    output = queries.new_empty(*queries.shape[:2], values.shape[-1])
    for tokens, slots, bias in groups:
        q, k, v = (
            source.index_select(0, index.flatten()).unflatten(0, (len(slots), -1)).transpose(1, 2)
            for source, index in ((queries, tokens), (keys, slots), (values, slots))
        )
        if cap or sinks is not None:
            attended = _attend_without_sdpa(q, k, v, bias, scale, cap, sinks)
        else:
            attended = F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
        output.index_copy_(0, tokens, attended.transpose(1, 2).flatten(0, 1))
    return output


def _attend_without_sdpa(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """Compute attention step by step, since torch's own has neither a soft cap nor sinks."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores + bias
    log_total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.float()[:, None, None])
    return (scores - log_total).exp().to(v.dtype) @ v
