"""`top_k` in Triton. Ties go to the lowest token.

One pass takes each short chunk's peak and mass. The K best tokens lie in the K chunks with the
highest peaks, so only those are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 256
CHUNKS_A_PROGRAM = 16
_FLOOR = tl.constexpr(-1e30)  # Stands in for minus infinity and NaN. Below it is only what is used.
_NO_TOKEN = tl.constexpr(2**30)


@triton.jit
def _load_chunks(row: tl.tensor, chunks: tl.tensor, vocab: int, CHUNK: tl.constexpr) -> tl.tensor:
    ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(row + ids, mask=ids < vocab, other=0.0).to(tl.float32)
    return ids, tl.where(ids < vocab, tl.where(x > _FLOOR, x, _FLOOR), -float("inf"))


@triton.jit
def scan_chunks(
    logits: tl.tensor,
    parts: tl.tensor,
    row_stride: int,
    vocab: int,
    CHUNK: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, CHUNK)
    chunks = tl.program_id(1) * EACH + tl.arange(0, EACH)
    _, x = _load_chunks(logits + row * row_stride, chunks, vocab, CHUNK)
    peaks = tl.maximum(tl.max(x, 1), _FLOOR)
    own = parts + 2 * row * count + chunks
    tl.store(own, peaks, mask=chunks < count)
    tl.store(own + count, tl.sum(tl.exp(x - peaks[:, None]), 1), mask=chunks < count)


@triton.jit
def select_tokens(
    logits: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    log_partitions: tl.tensor,
    row_stride: int,
    vocab: int,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, CHUNK)
    chunk, rank = tl.arange(0, CHUNKS), tl.arange(0, RANKS)
    own = parts + 2 * row * count + chunk
    peaks = tl.load(own, mask=chunk < count, other=-float("inf"))
    masses = tl.load(own + count, mask=chunk < count, other=0.0)
    peak = tl.max(peaks, 0)
    tl.store(log_partitions + row, peak + tl.log(tl.sum(masses * tl.exp(peaks - peak), 0)))

    best_chunks = tl.zeros([RANKS], tl.int32) + count
    for i in range(K):
        best = tl.argmax(peaks, 0, tie_break_left=True)
        best_chunks = tl.where((rank == i) & (i < count), best, best_chunks)
        peaks = tl.where(chunk == best, -float("inf"), peaks)

    ids, x = _load_chunks(logits + row * row_stride, best_chunks, vocab, CHUNK)
    for i in range(K):
        value = tl.max(x)
        token = tl.min(tl.where(x == value, ids, _NO_TOKEN))
        tl.store(tokens + row * K + i, token)
        tl.store(values + row * K + i, value)
        x = tl.where(ids == token, -float("inf"), x)


def top_k_triton(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    (rows, vocab), stride = logits.shape, logits.stride(0)
    chunks = triton.cdiv(vocab, CHUNK)
    parts = logits.new_empty(rows, 2, chunks, dtype=torch.float32)
    results = (
        parts.new_empty(rows, k, dtype=torch.long),
        parts.new_empty(rows, k),
        parts.new_empty(rows, 1),
    )
    programs = triton.cdiv(chunks, CHUNKS_A_PROGRAM)
    scan_chunks[rows, programs](logits, parts, stride, vocab, CHUNK, CHUNKS_A_PROGRAM)
    ranks, padded = triton.next_power_of_2(k), triton.next_power_of_2(chunks)
    select_tokens[rows,](logits, parts, *results, stride, vocab, k, ranks, CHUNK, padded)
    return results
