"""Packs a block's logprobs into one tensor, so that they reach the host along with its tokens."""

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Logprobs, WantedLogprobs
from sglang_lilicorr.kernels.transfer import upload


def pack(logits: Tensor, tokens: Tensor, mask_id: int, wanted: WantedLogprobs) -> Tensor:
    """Return a row for each position of one block's `logits` [B, V], in the order of `Logprobs`.

    The top tokens' ids are packed as float32 too, which holds any token id exactly.
    """
    lowest = torch.finfo(logits.dtype).min  # JSON cannot express minus infinity.
    log_probs = (logits / wanted.temperature).log_softmax(1).nan_to_num_(nan=lowest, neginf=lowest)
    of_written = log_probs.gather(1, tokens.unsqueeze(1))
    of_named = log_probs.index_select(1, upload(wanted.tokens, logits.device))
    log_probs[:, mask_id].fill_(-torch.inf)
    top = log_probs.topk(wanted.top)
    return torch.cat([of_written, top.values, top.indices.float(), of_named], dim=1)


def unpack(row: list[float], wanted: WantedLogprobs) -> Logprobs:
    """Read one row of what `pack` returned."""
    value, *rest = row
    top = wanted.top
    return Logprobs(
        value=value,
        top_values=rest[:top],
        top_tokens=[int(token) for token in rest[top : 2 * top]],
        of_tokens=rest[2 * top :],
    )
