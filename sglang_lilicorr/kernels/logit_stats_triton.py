"""`logit_stats` in Triton. The logits are read once, a tile a program, and the tiles are merged.

A block has as few as four rows, so a program for each row would leave most of a GPU idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
_FLOOR = tl.constexpr(-1e30)  # Stands in for minus infinity and NaN, so that 0 * x is 0.


@triton.jit
def scan_tiles(
    logits: tl.tensor,
    parts: tl.tensor,
    part_tops: tl.tensor,
    row_stride: int,
    vocab: int,
    excluded: int,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * row_stride + ids, mask=ids < vocab, other=_FLOOR)
    x = tl.where(x > _FLOOR, x, _FLOOR)
    peak = tl.max(x, 0)
    weights = tl.where(ids < vocab, tl.exp(x - peak), 0.0)
    allowed = tl.where((ids < vocab) & (ids != excluded), x, -float("inf"))
    top = tile * TILE + tl.argmax(allowed, 0, tie_break_left=True)

    at = row * tl.num_programs(1) + tile
    tl.store(part_tops + at, top)
    tl.store(parts + 5 * at, peak)
    tl.store(parts + 5 * at + 1, tl.sum(weights, 0))
    tl.store(parts + 5 * at + 2, tl.sum(weights * (x - peak), 0))
    tl.store(parts + 5 * at + 3, tl.max(allowed, 0))
    tl.store(parts + 5 * at + 4, tl.max(tl.where(ids == top, -float("inf"), allowed), 0))


@triton.jit
def merge_tiles(
    parts: tl.tensor,
    part_tops: tl.tensor,
    tops: tl.tensor,
    floats: tl.tensor,
    tiles: int,
    TILES: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    tile = tl.arange(0, TILES)
    own, real = parts + 5 * (row * tiles + tile), tile < tiles
    peaks = tl.load(own, mask=real, other=_FLOOR)
    totals = tl.load(own + 1, mask=real, other=0.0)
    moments = tl.load(own + 2, mask=real, other=0.0)
    firsts = tl.load(own + 3, mask=real, other=-float("inf"))
    seconds = tl.load(own + 4, mask=real, other=-float("inf"))

    peak = tl.max(peaks, 0)
    scales = tl.exp(peaks - peak)
    total = tl.sum(totals * scales, 0)
    moment = tl.sum(moments * scales + totals * scales * (peaks - peak), 0)
    winner = tl.argmax(firsts, 0, tie_break_left=True)
    confidence = tl.exp(tl.max(firsts, 0) - peak) / total
    second = tl.max(tl.where(tile == winner, seconds, firsts), 0)

    tl.store(tops + row, tl.load(part_tops + row * tiles + winner))
    tl.store(floats + row, confidence)
    tl.store(floats + rows + row, confidence - tl.exp(second - peak) / total)
    tl.store(floats + 2 * rows + row, tl.log(total) - moment / total)
    tl.store(floats + 3 * rows + row, peak)
    tl.store(floats + 4 * rows + row, total)


def logit_stats_triton(logits: Tensor, excluded: int) -> tuple[Tensor, Tensor]:
    """`top` [rows], and the other statistics [5, rows]."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, TILE)
    parts, floats = logits.new_empty(rows, tiles, 5), logits.new_empty(5, rows)
    part_tops = logits.new_empty(rows, tiles, dtype=torch.int32)
    tops = logits.new_empty(rows, dtype=torch.long)
    scan_tiles[rows, tiles](logits, parts, part_tops, logits.stride(0), vocab, excluded, TILE)
    merge_tiles[rows,](parts, part_tops, tops, floats, tiles, triton.next_power_of_2(tiles))
    return tops, floats
