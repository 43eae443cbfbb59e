"""A block's log-probabilities, packed so that they reach the host with its tokens."""

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Logprobs, WantedLogprobs
from sglang_lilicorr.kernels.transfer import upload


def pack(logits: Tensor, tokens: Tensor, mask_id: int, wanted: WantedLogprobs) -> Tensor:
    """[B, 1 + 2 * top + tokens] for one block's logits [B, V]. float32 holds any token id."""
    least = torch.finfo(logits.dtype).min  # JSON has no infinity.
    every = (logits / wanted.temperature).log_softmax(1).nan_to_num_(nan=least, neginf=least)
    own = every.gather(1, tokens.unsqueeze(1))
    named = every.index_select(1, upload(wanted.tokens, logits.device))
    every[:, mask_id].fill_(-torch.inf)
    top = every.topk(wanted.top)
    return torch.cat([own, top.values, top.indices.float(), named], dim=1)


def unpack(row: list[float], wanted: WantedLogprobs) -> Logprobs:
    own, *rest = row
    k = wanted.top
    return Logprobs(own, rest[:k], [int(token) for token in rest[k : 2 * k]], rest[2 * k :])
