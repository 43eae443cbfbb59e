"""A diffusion model's forward on rows of our own choice."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessorOutput
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
    enable_num_token_non_padded,
)
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from sglang_lilicorr.host.attention.block_forward import BlockForward
from sglang_lilicorr.host.attention.layers import causal_rows
from sglang_lilicorr.host.compat.installed import pools
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.interfaces import Row
from sglang_lilicorr.kernels.transfer import upload


class DiffusionRunner:
    tree_cache: BasePrefixCache
    """The scheduler's, which builds it after the worker."""

    def __init__(self, runner: ModelRunner, block_size: int) -> None:
        self._runner, self._size = runner, block_size
        self._allocator = runner.token_to_kv_pool_allocator
        self.block_forward = BlockForward(runner)
        self.block_forward.check_capture(block_size)

    def room_for_guesses(self, rows: int) -> int:
        rows = min(rows, len(self._runner.req_to_token_pool.free_slots))
        evict_from_tree_cache(self.tree_cache, rows * self._size)
        return min(rows, self._allocator.available_size() // self._size)

    def forward(self, rows: Sequence[Row]) -> tuple[Tensor, bool]:
        if (is_causal := causal_rows()) is not None:
            is_causal[: len(rows)] = upload([row.is_causal for row in rows], is_causal.device)
        with self._table_rows(rows) as table_rows:
            result = self.block_forward(forward_batch_of(rows, table_rows, self._runner))
        return result.logits_output.full_logits, result.can_run_graph

    @contextmanager
    def _table_rows(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """A guess borrows an idle row of the slot table: its request's, with slots of its own.

        The guesses stand last. Whoever gets their slots next writes after this forward has read.
        """
        pool, size = self._runner.req_to_token_pool, self._size
        table, own = pool.req_to_token, [row.req.kv.req_pool_idx for row in rows]
        if not (guesses := [row for row in rows if row.is_guess]):
            yield own
            return
        real, lent = len(rows) - len(guesses), pool.free_slots[: len(guesses)]
        blocks = [(lent[at], row.start, at) for at, row in enumerate(guesses)]
        for at, row in enumerate(guesses):
            if row.follows is not None:
                blocks.append((lent[at], row.start - size, row.follows - real))
        places, starts, which = upload(blocks, table.device).unbind(1)
        known = max(row.start for row in guesses)
        table[places[: len(guesses)], :known] = table[upload(own[real:], table.device), :known]
        slots = self._allocator.alloc(len(guesses) * size)
        try:
            positions = starts.unsqueeze(1) + torch.arange(size, device=table.device)
            table[places.unsqueeze(1), positions] = slots.view(-1, size)[which].to(table.dtype)
            yield own[:real] + lent
        finally:
            self._allocator.free_segment(slots, start_pos=0)

    def logits(self, hidden: Tensor) -> Tensor:
        model = self._runner.model
        metadata = LogitsMetadata(forward_mode=ForwardMode.DLLM_EXTEND)
        return model.logits_processor._get_logits(hidden, model.lm_head, metadata)


@patch(
    "layers.logits_processor.LogitsProcessor._get_dllm_logits",
    remove_when="A diffusion forward can return hidden states in place of logits.",
)
def _skip_lm_head(
    _original: Original, _processor: object, hidden: Tensor, *_: object
) -> LogitsProcessorOutput:
    """The graph ends before the LM head, so that rows which only store KV skip it."""
    return LogitsProcessorOutput(next_token_logits=None, full_logits=hidden)


def forward_batch_of(
    rows: Sequence[Row], table_rows: list[int], runner: ModelRunner
) -> ForwardBatch:
    count, size, device = len(rows), len(rows[0].tokens), runner.device
    starts = [row.start for row in rows]
    ends = [start + size for start in starts]
    tokens = [token for row in rows for token in row.tokens]
    sent = upload(table_rows + starts + ends + tokens, device)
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
    translator = pools.translator_of(runner)
    translator.own_plan(batch).bind(batch, translator)
    return batch
