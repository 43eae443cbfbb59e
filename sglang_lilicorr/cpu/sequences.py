"""Describes a batch to the attention: each request's tokens, and which of them a token sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels import native


class Visibility(NamedTuple):
    """Which keys a layer lets a token see."""

    causal: bool
    """It applies only where the batch brings no mask."""
    window: int
    """How many positions a token sees before its own. A negative number means no limit."""
    chunk: int = 0
    """If set, positions form chunks of this size, and a token sees only its own chunk."""


class Sequences(NamedTuple):
    """The N requests of one forward, in the form that the attention kernel reads."""

    req_to_token: Tensor
    """SGLang's table of KV slots, in int32."""
    spans: Tensor
    """[3, N]: each request's row in that table, its cached tokens and its new tokens."""
    mask: Tensor | None
    """[N, W, W], in uint8: which new tokens each new token sees."""


def sequences_of(
    req_to_token: Tensor, rows: Tensor, cached: Tensor, new: Tensor | int, mask: Tensor | None
) -> Sequences:
    """Pack a batch into memory from `native.output`.

    In a graph that memory has fixed addresses, so each layer's launch can be encoded in advance.
    """
    spans = native.output((3, len(rows)), torch.long)
    spans[0] = rows
    spans[1] = cached
    if isinstance(new, int):
        spans[2].fill_(new)
    else:
        spans[2] = new
    if mask is not None:
        mask = native.output(mask.shape, torch.uint8).copy_(mask)
    return Sequences(req_to_token, spans, mask)
