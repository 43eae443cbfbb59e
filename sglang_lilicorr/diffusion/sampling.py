"""Drawing a block's tokens. A draw depends on its request's seed and on nothing in the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Block, Sampling
from sglang_lilicorr.kernels.filters import Filters, truncate
from sglang_lilicorr.kernels.noise import draw_by_bin
from sglang_lilicorr.kernels.transfer import upload

_STEP_STRIDE = 0xD1B54A32D192ED03
"""Between the seeds of two steps. With the stride between `n` answers, they would share noise."""


def draw_blocks(blocks: Sequence[Block], logits: Tensor, mask_id: int, top: Tensor) -> Tensor:
    """[N, B]: `top`, with draws for the blocks that sample."""
    picks = top.clone()
    together = {
        row: (block, block.options.sampling)
        for row, block in enumerate(blocks)
        if block.options.sampling
    }
    if together:
        rows = upload([*together], logits.device)
        drawn = _draw_together([*together.values()], logits[rows], mask_id)
        picks[rows] = drawn.where(drawn != mask_id, top[rows])  # Logits that are not finite.
    return picks


def _draw_together(blocks: list[tuple[Block, Sampling]], logits: Tensor, mask_id: int) -> Tensor:
    """It overwrites `logits`. The noise is a hash of the seed, the step and the position."""
    (_, size, vocab), device = logits.shape, logits.device
    whole = [
        ((own.seed + block.steps * _STEP_STRIDE) % 2**63, block.start, own.top_k or vocab)
        for block, own in blocks
    ]
    shares = [(own.temperature, own.top_p, own.min_p) for _, own in blocks]
    seeds, starts, top_ks = upload(whole, device).T.repeat_interleave(size, 1).contiguous()
    heat, top_ps, min_ps = upload(shares, device, torch.float32).T.repeat_interleave(size, 1)
    logits = logits.flatten(0, 1)
    logits[:, mask_id].fill_(-torch.inf)
    probs = logits.sub_(logits.amax(1, keepdim=True)).div_(heat.unsqueeze(1)).softmax(1)
    probs.nan_to_num_(0)
    if any(own.top_k or own.top_p < 1 or own.min_p for _, own in blocks):
        truncate(probs, Filters(top_ks.int(), top_ps.contiguous(), min_ps.contiguous()))
    rows = torch.arange(len(probs), device=device)
    return draw_by_bin(probs, starts + rows % size, rows, seeds).view(-1, size)
