"""Draws tokens for the blocks of requests that sample.

A draw's noise is a hash of the request's seed, the block's step and the position. So a seed gives
the same text whatever else is in the batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Block, Sampling
from sglang_lilicorr.kernels.filters import Filters, truncate
from sglang_lilicorr.kernels.noise import draw_by_bin
from sglang_lilicorr.kernels.transfer import upload

_STEP_STRIDE = 0xD1B54A32D192ED03
"""Each step adds this to the seed. It must differ from the stride between the seeds of a request's
`n` answers, or one answer's step would have the same noise as another answer's next step."""


def draw_blocks(blocks: Sequence[Block], logits: Tensor, mask_id: int, top: Tensor) -> Tensor:
    """Return a token for each position [N, B]: a draw if its block samples, and otherwise `top`."""
    picks = top.clone()
    sampling_blocks = {
        row: (block, block.options.sampling)
        for row, block in enumerate(blocks)
        if block.options.sampling
    }
    if sampling_blocks:
        rows = upload([*sampling_blocks], logits.device)
        drawn = _draw([*sampling_blocks.values()], logits[rows], mask_id)
        # The mask can be drawn only from logits that are not finite, and must never be written.
        picks[rows] = drawn.where(drawn != mask_id, top[rows])
    return picks


def _draw(blocks: list[tuple[Block, Sampling]], logits: Tensor, mask_id: int) -> Tensor:
    """Draw at every position of these blocks at once. This overwrites `logits`."""
    _, size, vocab_size = logits.shape
    device = logits.device
    integers = [
        (_seed_of_step(sampling.seed, block.steps), block.start, sampling.top_k or vocab_size)
        for block, sampling in blocks
    ]
    floats = [(sampling.temperature, sampling.top_p, sampling.min_p) for _, sampling in blocks]
    seeds, starts, top_ks = upload(integers, device).T.repeat_interleave(size, 1).contiguous()
    float_options = upload(floats, device, torch.float32).T.repeat_interleave(size, 1)
    temperatures, top_ps, min_ps = float_options

    logits = logits.flatten(0, 1)
    logits[:, mask_id].fill_(-torch.inf)
    probs = logits.sub_(logits.amax(1, keepdim=True)).div_(temperatures.unsqueeze(1)).softmax(1)
    probs.nan_to_num_(0)
    if any(sampling.top_k or sampling.top_p < 1 or sampling.min_p for _, sampling in blocks):
        truncate(probs, Filters(top_ks.int(), top_ps.contiguous(), min_ps.contiguous()))
    rows = torch.arange(len(probs), device=device)
    positions = starts + rows % size
    return draw_by_bin(probs, positions, rows, seeds).view(-1, size)


def _seed_of_step(seed: int, step: int) -> int:
    return (seed + step * _STEP_STRIDE) % 2**63
