"""Drawing a block's tokens. A draw depends on its request's seed and on nothing in the batch."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Block, Sampling
from sglang_lilicorr.kernels.filters import Filters, truncate
from sglang_lilicorr.kernels.noise import draw_by_bin
from sglang_lilicorr.kernels.transfer import upload

_GOLDEN = 0x9E3779B97F4A7C15


def draw_blocks(blocks: Sequence[Block], logits: Tensor, mask_id: int, top: Tensor) -> Tensor:
    """[N, B]: `top`, with draws for the blocks that sample.

    Those without a seed draw together. A seed's text is promised, and needs a generator of its own.
    """
    picks, together = top.clone(), {}
    for row, block in enumerate(blocks):
        if (sampling := block.choices.sampling) and sampling.is_secret:
            together[row] = block, sampling
        elif sampling:
            picks[row] = draw(logits[row], mask_id, sampling, (block.start, block.steps))
    if together:
        rows = upload([*together], logits.device)
        drawn = _draw_together([*together.values()], logits[rows], mask_id)
        picks[rows] = drawn.where(drawn != mask_id, top[rows])  # Logits that are not finite.
    return picks


def _draw_together(blocks: list[tuple[Block, Sampling]], logits: Tensor, mask_id: int) -> Tensor:
    """It overwrites `logits`. The noise is a hash of the seed, the step and the position."""
    (_, size, vocab), device = logits.shape, logits.device
    whole = [
        ((own.seed + block.steps * _GOLDEN) % 2**63, block.start, own.top_k or vocab)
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


def draw(logits: Tensor, mask_id: int, sampling: Sampling, moment: tuple[int, ...]) -> Tensor:
    """A token [B] from each row of `logits` [B, V]. Each `moment` has noise of its own."""
    weights = filtered(logits, mask_id, sampling)
    digest = hashlib.blake2b(repr((sampling.seed, moment)).encode(), digest_size=8).digest()
    generator = torch.Generator(logits.device).manual_seed(int.from_bytes(digest))
    # The first of independent exponential clocks to ring is an exact draw, and needs no sync.
    clocks = torch.empty_like(weights).exponential_(generator=generator).clamp_(min=1e-30)
    return weights.div_(clocks).argmax(1)


def filtered(logits: Tensor, mask_id: int, sampling: Sampling) -> Tensor:
    """The probabilities, with zeros where a filter applies and -1 for the mask.

    As in SGLang, every filter reads the same distribution, not the one that another has left.
    """
    allowed = logits.clone()
    allowed[:, mask_id].fill_(-torch.inf)
    weights = ((allowed - allowed.amax(1, keepdim=True)) / sampling.temperature).softmax(1)
    if sampling.top_k is not None or sampling.top_p < 1:
        ranked, order = weights.sort(dim=1, descending=True, stable=True)
        if sampling.top_p < 1:
            ranked.masked_fill_(ranked.cumsum(1) - ranked > sampling.top_p, 0)
        if sampling.top_k is not None:
            ranked[:, sampling.top_k :].fill_(0)
        weights.scatter_(1, order, ranked)
    if sampling.min_p:
        weights.masked_fill_(weights < sampling.min_p * weights.amax(1, keepdim=True), 0)
    weights.nan_to_num_(0)[:, mask_id].fill_(-1)
    return weights
