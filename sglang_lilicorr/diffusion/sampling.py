"""Drawing a block's tokens. A draw depends on its request's seed and on nothing in the batch."""

import hashlib

import torch
from torch import Tensor

from sglang_lilicorr.diffusion.block import Sampling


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
