"""A forward's rows. Each is one block of one request, and a request may have several.

A row attends to itself and to its request's earlier slots. Where a layer's KV is stored before it
is read, those may be other rows of the same forward. So a prompt's blocks, and a finished block
whose KV is stale, ride along with the next block's first step, in the same graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
    enable_num_token_non_padded,
)

from sglang_lilicorr.diffusion.progress import progress_of
from sglang_lilicorr.kernels.transfer import upload

STORE_BEFORE_READING = ("triton", "portable")
"""Attention backends. FlashInfer stores a diffusion block's KV only after it has attended."""
_TOKENS_A_FORWARD = 512


class Row(NamedTuple):
    req: Any
    start: int
    tokens: Sequence[int]


def most_rows(config: Any) -> int:
    """Enough for each request's step and commit, and for a long stretch of a prompt."""
    return max(2 * config.max_running_requests, _TOKENS_A_FORWARD // config.block_size)


def share_out(reqs: Sequence[Any], limit: int, each: int) -> tuple[list[Row], list[Row]]:
    """The rows that take a step, and those that only store KV: `limit` in all, `each` a request.

    The shortest backlog goes first, so a long prompt holds up nobody's decoding.
    """
    stepping: list[Row] = []
    storing: list[Row] = []
    for req in sorted(reqs, key=lambda r: progress_of(r).block.start - progress_of(r).stored):
        block, stored = progress_of(req).block, progress_of(req).stored
        size, room = len(block.tokens), min(each, limit - len(stepping) - len(storing))
        for start in range(stored, block.end, size)[:room]:
            if start == block.start:
                stepping.append(Row(req, start, block.tokens))
            else:
                storing.append(Row(req, start, req.full_untruncated_fill_ids[start : start + size]))
    return stepping, storing


def forward_batch_of(rows: Sequence[Row], runner: Any) -> ForwardBatch:
    count, size, device = len(rows), len(rows[0].tokens), runner.device
    starts = [row.start for row in rows]
    ends = [start + size for start in starts]
    pool_rows = [row.req.kv.req_pool_idx for row in rows]
    tokens = [token for row in rows for token in row.tokens]
    sent = upload(pool_rows + starts + ends + tokens, device)
    indices, prefix_lens, seq_lens, input_ids = sent.split([count, count, count, count * size])
    positions = prefix_lens.unsqueeze(1) + torch.arange(size, device=device)
    slots = runner.req_to_token_pool.req_to_token[indices.unsqueeze(1), positions]
    batch = ForwardBatch(
        forward_mode=ForwardMode.DLLM_EXTEND,
        batch_size=count,
        input_ids=input_ids,
        positions=positions.flatten(),
        req_pool_indices=indices,
        seq_lens=seq_lens,
        seq_lens_cpu=torch.tensor(ends),
        seq_lens_sum=sum(ends),
        out_cache_loc=slots.flatten().long(),
        extend_num_tokens=count * size,
        extend_seq_lens=torch.full((count,), size, dtype=torch.int32, device=device),
        extend_seq_lens_cpu=[size] * count,
        extend_prefix_lens=prefix_lens.int(),
        extend_prefix_lens_cpu=starts,
        extend_start_loc=torch.arange(0, count * size, size, dtype=torch.int32, device=device),
        spec_algorithm=runner.spec_algorithm,
        capture_hidden_mode=CaptureHiddenMode.NULL,
        global_num_token_non_padded_cpu=count * size,
    )
    if enable_num_token_non_padded():
        batch.num_token_non_padded = input_ids.new_full((), count * size, dtype=torch.int32)
    translator = runner.kv_index_translator
    translator.own_plan(batch).bind(batch, translator)
    return batch
