"""The torch twin of the attention kernel, for a machine without a compiler and for float16.

A request with L cached and W new tokens costs W x (L + W). Requests of equal W and similar L run
as one padded batch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.cpu.sequences import Sequences, Visibility
from sglang_lilicorr.kernels.launch import kernel


class Group(NamedTuple):
    """G requests with W new tokens each."""

    tokens: Tensor
    """[G * W]: the group's rows in the flat batch."""
    slots: Tensor
    """[G, keys]"""
    bias: Tensor
    """[G, 1, W, keys]: zero or minus infinity."""


@kernel
def plan(
    sequences: Sequences, visibility: Visibility, slot_map: Tensor | None, dtype: torch.dtype
) -> list[Group]:
    """Who reads which slots."""
    req_to_token, (rows, cached, counts), mask = sequences
    ends = cached + counts
    first_token = counts.cumsum(0) - counts
    groups = []
    for members in _similar(counts.tolist(), ends.tolist()):
        index = torch.tensor(members)
        start, end = cached[index, None, None], ends[index, None, None]
        token = torch.arange(int(counts[members[0]]))[:, None]
        oldest = max(int(start.min()) - visibility.window, 0) if visibility.window >= 0 else 0
        key = torch.arange(oldest, int(end.max()))

        visible, own, others = (key < end).repeat(1, len(token), 1), start + token, key
        if mask is not None:
            node = (key - start).clamp(0, len(token) - 1)
            visible &= (key < start) | mask[index[:, None, None], token, node].bool()
            depths = mask[index, : len(token), : len(token)].tril(-1).sum(-1)
            own = start + depths.unsqueeze(2)
            others = torch.where(key < start, key, start + depths.unsqueeze(1).gather(2, node))
        elif visibility.causal:
            visible &= key <= start + token
        if visibility.window >= 0:
            visible &= others >= own - visibility.window
        if visibility.chunk:
            visible &= others // visibility.chunk == own // visibility.chunk

        # Padding repeats the last slot: what an unwritten one holds may not even be finite.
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


def _similar(counts: list[int], ends: list[int]) -> list[list[int]]:
    """Request indices in groups that padding at most doubles."""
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
    """[T, heads, D] for queries [T, heads, D], and caches [slots, KV heads, D]."""
    output = queries.new_empty(*queries.shape[:2], values.shape[-1])
    for tokens, slots, bias in groups:
        q, k, v = (
            source.index_select(0, index.flatten()).unflatten(0, (len(slots), -1)).transpose(1, 2)
            for source, index in ((queries, tokens), (keys, slots), (values, slots))
        )
        if cap or sinks is not None:
            mixed = _spelled_out(q, k, v, bias, scale, cap, sinks)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
        output.index_copy_(0, tokens, mixed.transpose(1, 2).flatten(0, 1))
    return output


def _spelled_out(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """With a soft cap on the scores, or with sinks: keys that take weight and have no value."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores + bias
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float()[:, None, None])
    return (scores - total).exp().to(v.dtype) @ v
