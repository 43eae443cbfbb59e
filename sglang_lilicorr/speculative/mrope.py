"""Gives the drafter its positions when the target uses multimodal RoPE (M-RoPE).

M-RoPE gives each token three positions: time, height and width. The drafter uses the first. An
image advances it by less than the image's number of tokens, so it falls behind the token's index.
"""

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Request


def shifts(req: Request, start: int, count: int) -> Tensor:
    """Return [count + 1]: what to add to a token's index to get its temporal position.

    The first entries are for the `count` tokens from `start`. The last holds for the whole answer.
    """
    mrope_positions = req.multimodal_inputs.mrope_positions if req.multimodal_inputs else None
    if mrope_positions is None:
        return torch.zeros(count + 1, dtype=torch.long)
    prompt_length = mrope_positions.shape[1]
    answer_shift = mrope_positions.max().cpu().view(1) + 1 - prompt_length
    prompt_shifts = mrope_positions[0].cpu() - torch.arange(prompt_length)
    table = torch.cat([prompt_shifts, answer_shift])
    # The prefill of a retracted request goes on past the prompt, into its answer so far.
    indices = torch.arange(start, start + count).clamp(max=prompt_length)
    return torch.cat([table[indices], answer_shift])
