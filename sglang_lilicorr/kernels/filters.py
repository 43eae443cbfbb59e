"""Top-k, top-p and min-p without sorting the vocabulary.

All three see the full softmax. Tokens rank by probability, and equal ones by id, as a GPU sorts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.filters_triton import draw_by_rank_triton, truncate_triton
from sglang_lilicorr.kernels.hashing import gumbel
from sglang_lilicorr.kernels.launch import kernel, on_triton


class Filters(NamedTuple):
    """Each [rows]."""

    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor


@kernel
def truncate(probs: Tensor, filters: Filters) -> None:
    """Zero what the filters drop from contiguous `probs` [rows, V], in place."""
    if on_triton(probs):
        truncate_triton(probs, *filters)
    else:
        truncate_torch(probs, filters)


@kernel
def draw_by_rank(
    probs: Tensor, filters: Filters, positions: Tensor, rows: Tensor, seeds: Tensor
) -> Tensor:
    """The token that SGLang's seeded sampler draws from each of `rows`, with these `seeds`.

    Its Gumbel noise is a hash of the seed, the position and a token's rank.
    """
    if on_triton(probs):
        return draw_by_rank_triton(probs, *filters, positions, rows, seeds)
    return draw_by_rank_torch(probs, filters, positions, rows, seeds)


def truncate_torch(probs: Tensor, filters: Filters) -> None:
    for row, *own in zip(probs, *filters, strict=True):
        if own[0] < len(row) or own[1] < 1 or own[2] > 0:
            tokens, kept = _kept(row, *own)
            row.zero_()[tokens] = kept


def draw_by_rank_torch(
    probs: Tensor, filters: Filters, positions: Tensor, rows: Tensor, seeds: Tensor
) -> Tensor:
    drawn = torch.zeros_like(rows)
    for place, row in enumerate(rows.tolist()):
        own = probs[row]
        tokens, kept = _kept(own, *(part[row] for part in filters))
        if len(tokens):
            ranks = torch.arange(len(tokens), device=probs.device)
            noise = gumbel(seeds[place, None], positions[row, None], ranks)[0]
            rank = (kept.double().log() + noise).argmax()
            if (own == kept[rank]).sum() > 1:  # A CPU's sort has an order of its own for ties.
                tokens = (own * (own >= kept[0] * filters.min_ps[row])).sort(descending=True)[1]
            drawn[place] = tokens[rank]
    return drawn


def _kept(probs: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> tuple[Tensor, Tensor]:
    """One row's tokens and their probabilities, by rank. Only those that may stay are sorted."""
    floor = torch.maximum(probs.max() * min_p, (1 - top_p) / (2 * len(probs)))
    if top_k < len(probs):
        floor = torch.maximum(floor, probs.topk(int(top_k), sorted=False).values.min())
    tokens = ((probs >= floor) & (probs > 0)).nonzero()[:, 0]
    ranked, order = probs[tokens].sort(descending=True, stable=True)
    count = min(int(top_k), int((ranked.cumsum(0) - ranked <= top_p).sum()))
    return tokens[order[:count]], ranked[:count]
