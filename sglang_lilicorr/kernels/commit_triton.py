"""Implements `commit` in Triton. Each program moves one request's rows in one buffer.

A program goes in order of depth, and the same thread always handles the same word of a row, so each
row is read before it is overwritten. One compiled variant serves every batch size and width.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 512


@triton.jit(do_not_specialize=["width"])
def move_rows(
    table: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    lengths: tl.tensor,
    width: int,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    entry = table + 3 * tl.program_id(1)
    rows = tl.load(entry).to(tl.pointer_type(tl.int32))
    stride = tl.load(entry + 1)
    words = tl.load(entry + 2)
    # The root, at depth 0, is always in its place already.
    for depth in range(1, tl.load(lengths + request)):
        slot = tl.load(slots + request * width + depth)
        source = tl.load(sources + request * width + depth)
        if slot != source:
            for start in range(0, words, TILE):
                word = start + tl.arange(0, TILE)
                row = tl.load(rows + source * stride + word, mask=word < words)
                tl.store(rows + slot * stride + word, row, mask=word < words)


def commit_triton(table: Tensor, slots: Tensor, sources: Tensor, lengths: Tensor) -> None:
    requests, width = slots.shape
    path = (part.contiguous() for part in (slots, sources, lengths))
    move_rows[requests, len(table)](table, *path, width, TILE)
