"""A diffusion model's forward on rows of our own choice."""

from collections.abc import Sequence

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
    enable_num_token_non_padded,
)
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from sglang_lilicorr.host.api import Row
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.v0_5.block_forward import BlockForward
from sglang_lilicorr.kernels.transfer import upload


class DiffusionRunner:
    def __init__(self, runner: ModelRunner, block_size: int) -> None:
        self._runner = runner
        self.block_forward = BlockForward(runner)
        self.block_forward.check_capture(block_size)

    def forward(self, rows: Sequence[Row]) -> tuple[Tensor, bool]:
        result = self.block_forward(forward_batch_of(rows, self._runner))
        output, replayed = result.logits_output, result.can_run_graph
        return output.full_logits, replayed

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


def forward_batch_of(rows: Sequence[Row], runner: ModelRunner) -> ForwardBatch:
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
