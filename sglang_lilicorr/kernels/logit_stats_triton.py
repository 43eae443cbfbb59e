"""Implements `logit_stats` in Triton, reading the logits once.

One kernel reduces each tile of a row, and a second merges the tiles. A block has as few as four
rows, so one program for each row would leave most of a GPU idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
# This replaces minus infinity and NaN, so that a weight of 0 times a logit is 0.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def scan_tiles(
    logits: tl.tensor,
    tile_stats: tl.tensor,
    tile_tops: tl.tensor,
    row_stride: int,
    vocab: int,
    excluded: int,
    TILE: tl.constexpr,
) -> None:
    """Store a tile's best allowed token, and five statistics of the tile.

    They are the peak, the sum of the weights exp(logit - peak), the weighted sum of logit - peak
    (the moment), and the best and second-best logits among the allowed tokens.
    """
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * row_stride + ids, mask=ids < vocab, other=_FLOOR)
    x = tl.where(x > _FLOOR, x, _FLOOR)
    peak = tl.max(x, 0)
    weights = tl.where(ids < vocab, tl.exp(x - peak), 0.0)
    allowed = tl.where((ids < vocab) & (ids != excluded), x, -float("inf"))
    top = tile * TILE + tl.argmax(allowed, 0, tie_break_left=True)

    tile_index = row * tl.num_programs(1) + tile
    tl.store(tile_tops + tile_index, top)
    tl.store(tile_stats + 5 * tile_index, peak)
    tl.store(tile_stats + 5 * tile_index + 1, tl.sum(weights, 0))
    tl.store(tile_stats + 5 * tile_index + 2, tl.sum(weights * (x - peak), 0))
    tl.store(tile_stats + 5 * tile_index + 3, tl.max(allowed, 0))
    tl.store(
        tile_stats + 5 * tile_index + 4, tl.max(tl.where(ids == top, -float("inf"), allowed), 0)
    )


@triton.jit
def merge_tiles(
    tile_stats: tl.tensor,
    tile_tops: tl.tensor,
    tops: tl.tensor,
    floats: tl.tensor,
    tiles: int,
    TILES: tl.constexpr,
) -> None:
    """Merge one row's tiles, rescaling the sums of each from its peak to the row's."""
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    tile = tl.arange(0, TILES)
    pointers = tile_stats + 5 * (row * tiles + tile)
    is_real = tile < tiles
    peaks = tl.load(pointers, mask=is_real, other=_FLOOR)
    totals = tl.load(pointers + 1, mask=is_real, other=0.0)
    moments = tl.load(pointers + 2, mask=is_real, other=0.0)
    firsts = tl.load(pointers + 3, mask=is_real, other=-float("inf"))
    seconds = tl.load(pointers + 4, mask=is_real, other=-float("inf"))

    peak = tl.max(peaks, 0)
    scales = tl.exp(peaks - peak)
    total = tl.sum(totals * scales, 0)
    moment = tl.sum(moments * scales + totals * scales * (peaks - peak), 0)
    winner = tl.argmax(firsts, 0, tie_break_left=True)
    confidence = tl.exp(tl.max(firsts, 0) - peak) / total
    second = tl.max(tl.where(tile == winner, seconds, firsts), 0)

    tl.store(tops + row, tl.load(tile_tops + row * tiles + winner))
    tl.store(floats + row, confidence)
    tl.store(floats + rows + row, confidence - tl.exp(second - peak) / total)
    tl.store(floats + 2 * rows + row, tl.log(total) - moment / total)
    tl.store(floats + 3 * rows + row, peak)
    tl.store(floats + 4 * rows + row, total)


def logit_stats_triton(logits: Tensor, excluded: int) -> tuple[Tensor, Tensor]:
    """Return `LogitStats.top` [rows], and its other fields stacked as [5, rows]."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, TILE)
    tile_stats = logits.new_empty(rows, tiles, 5)
    floats = logits.new_empty(5, rows)
    tile_tops = logits.new_empty(rows, tiles, dtype=torch.int32)
    tops = logits.new_empty(rows, dtype=torch.long)
    scan_tiles[rows, tiles](logits, tile_stats, tile_tops, logits.stride(0), vocab, excluded, TILE)
    merge_tiles[rows,](tile_stats, tile_tops, tops, floats, tiles, triton.next_power_of_2(tiles))
    return tops, floats
