"""Runs a diffusion model's forward on the rows that our step has chosen."""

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
    """Implements `interfaces.DiffusionRunner`, where the methods are described."""

    tree_cache: BasePrefixCache
    """The prefix cache. Each round sets it, since the scheduler builds it after the worker."""

    def __init__(self, runner: ModelRunner, block_size: int) -> None:
        self._runner = runner
        self._block_size = block_size
        self._allocator = runner.token_to_kv_pool_allocator
        self.block_forward = BlockForward(runner)
        self.block_forward.check_capture(block_size)

    def room_for_guesses(self, rows: int) -> int:
        rows = min(rows, len(self._runner.req_to_token_pool.free_slots))
        evict_from_tree_cache(self.tree_cache, rows * self._block_size)
        return min(rows, self._allocator.available_size() // self._block_size)

    def forward(self, rows: Sequence[Row]) -> tuple[Tensor, bool]:
        if (is_causal := causal_rows()) is not None:
            is_causal[: len(rows)] = upload([row.is_causal for row in rows], is_causal.device)
        with self._table_rows(rows) as table_rows:
            result = self.block_forward(forward_batch_of(rows, table_rows, self._runner))
        return result.logits_output.full_logits, result.can_run_graph

    @contextmanager
    def _table_rows(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Yield, for each of `rows`, the row of SGLang's slot table that it reads.

        A real row reads its request's. A guess must not overwrite the request's KV, so it borrows
        an idle table row: a copy of its request's, with temporary slots for the guessed block.
        The guesses must be the last of `rows`.
        """
        request_rows = [row.req.kv.req_pool_idx for row in rows]
        if not (guesses := [row for row in rows if row.is_guess]):
            yield request_rows
            return
        pool = self._runner.req_to_token_pool
        table = pool.req_to_token
        size = self._block_size
        real_count = len(rows) - len(guesses)
        borrowed = pool.free_slots[: len(guesses)]
        # An entry is a table row, a position in it, and the guess whose slots go there. A guess
        # gets its own slots, and those of the block before it if that is a guess too.
        entries = [(borrowed[index], row.start, index) for index, row in enumerate(guesses)]
        for index, row in enumerate(guesses):
            if row.follows is not None:
                entries.append((borrowed[index], row.start - size, row.follows - real_count))
        table_rows, starts, guess_indices = upload(entries, table.device).unbind(1)
        known = max(row.start for row in guesses)
        source_rows = upload(request_rows[real_count:], table.device)
        table[table_rows[: len(guesses)], :known] = table[source_rows, :known]
        slots = self._allocator.alloc(len(guesses) * size)
        try:
            positions = starts.unsqueeze(1) + torch.arange(size, device=table.device)
            block_slots = slots.view(-1, size)[guess_indices]
            table[table_rows.unsqueeze(1), positions] = block_slots.to(table.dtype)
            yield request_rows[:real_count] + borrowed
        finally:
            # The forward may still be running, but any later write to these slots queues behind it.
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
    """SGLang runs the LM head on every row, although many of ours only store KV.

    We end the graph before the LM head, and later run that on the rows that need it.
    """
    return LogitsProcessorOutput(next_token_logits=None, full_logits=hidden)


def forward_batch_of(
    rows: Sequence[Row], table_rows: list[int], runner: ModelRunner
) -> ForwardBatch:
    """Build SGLang's batch, in which each row is a request that extends by one block."""
    count = len(rows)
    size = len(rows[0].tokens)
    device = runner.device
    starts = [row.start for row in rows]
    ends = [start + size for start in starts]
    tokens = [token for row in rows for token in row.tokens]
    # One copy to the device carries all four lists.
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
