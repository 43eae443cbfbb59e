"""What attention knows of a batch: each request's tokens, and which of them a token sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels import native


class Visibility(NamedTuple):
    """What a layer lets a token see, where the batch brings no mask."""

    causal: bool
    window: int
    """Positions back from a token's own; negative for all."""
    chunk: int = 0
    """If set, a token sees only the chunk of so many positions that it is in."""


class Sequences(NamedTuple):
    """The N requests of one forward."""

    req_to_token: Tensor
    """SGLang's table of KV slots, in int32."""
    spans: Tensor
    """[3, N]: each request's row in that table, its cached tokens and its new tokens."""
    mask: Tensor | None
    """[N, W, W], in uint8: which new tokens each new token sees."""


def sequences_of(
    req_to_token: Tensor, rows: Tensor, cached: Tensor, new: Tensor | int, mask: Tensor | None
) -> Sequences:
    """In a graph, all its tensors have fixed addresses, so that no layer has to look them up."""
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
