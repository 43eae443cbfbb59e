"""Computes the attention of one new token a row over a dense KV cache, as transformers keeps it.

On a CPU, torch's attention takes longer for that than all of a small model's products together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels import native

_WIDEST_VECTOR = 16
"""The C++ kernel reads whole vectors, so a head's size must be a multiple of this."""


def decode_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attend from `queries` [N, heads, D] to `keys` and `values` [N, KV heads, T, D].

    `mask` [N, T] is true at the keys that a row sees.
    """
    rows, heads, size = queries.shape
    is_dense = keys.stride(2) == size and keys.stride() == values.stride()
    if size % _WIDEST_VECTOR or not is_dense or not native.runs_natively(queries, keys, values):
        return decode_attention_torch(queries, keys, values, mask, scale)
    result = native.output(queries.shape, queries.dtype)
    native.launch(
        "decode_attention",
        queries.dtype,
        *(result, queries.contiguous(), keys, values, mask.to(torch.uint8).contiguous()),
        *(rows, heads, *keys.shape[1:], *keys.stride()[:2], float(scale)),
    )
    return result


def decode_attention_torch(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    # The heads that share a KV head stand in for a sequence of queries, so no key is copied.
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    mixed = F.scaled_dot_product_attention(grouped, keys, values, mask[:, None, None], scale=scale)
    return mixed.flatten(1, 2)
