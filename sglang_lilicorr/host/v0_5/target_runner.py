"""The target's verify forward, at each width."""

from collections.abc import Callable

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from sglang_lilicorr.drafting.layout import TreeMask
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.api import ForwardInputs, VerifyInput, VerifyOutput, VerifySlots
from sglang_lilicorr.host.v0_5.attention.choice import StepBackends
from sglang_lilicorr.host.v0_5.attention.mask import tree_mask
from sglang_lilicorr.host.v0_5.block_forward import BlockForward, kv_buffers
from sglang_lilicorr.host.v0_5.widths import Widths
from sglang_lilicorr.speculative.config import SpeculativeConfig


class TargetRunner:
    tree_mask: TreeMask

    def __init__(self, config: SpeculativeConfig, worker: TpModelWorker) -> None:
        self._config, self._worker = config, worker
        self._runner: ModelRunner = worker.model_runner
        self.block_forward = BlockForward(self._runner)
        self._widths = Widths(self._runner)
        if config.shape.is_tree and (self._runner.sliding_window_size or 0) > 0:
            raise LiLiCorrError(
                "The target has a sliding window that its configuration does not state, and "
                "cannot verify a tree. Add --speculative-eagle-topk 1."
            )

    def capture(self, backends: StepBackends) -> None:
        """SGLang has captured the widest. Add the other widths, and check them all."""
        shape, widest = self._config.shape, self.block_forward.graphs
        if shape.is_tree:
            self.tree_mask = tree_mask(self._runner.attn_backend, shape.width)
        for width in reversed(self._config.widths):
            if width != shape.width:
                self._widths.add(width, backends.verify if width > 1 else backends.paused, widest)
            with self._widths.at(width):
                self.block_forward.check_capture(width)
                graphs = self.block_forward.graphs
            has_mask = graphs is None or hasattr(graphs, "lilicorr_captured_mask")
            if shape.is_tree and width > 1 and not has_mask:
                raise LiLiCorrError(
                    f"{type(widest).__name__} captured the target without the tree mask. "
                    "Add --speculative-eagle-topk 1 or --disable-cuda-graph."
                )

    def kv_buffers(self) -> list[Tensor]:
        return kv_buffers(self._runner.token_to_kv_pool)

    def on_forward(self, post_forward: Callable[[ForwardInputs, Tensor], Tensor]) -> None:
        def hand_out(output: LogitsProcessorOutput, forward_batch: ForwardBatch) -> None:
            """A graph's only results are the fields of its output."""
            output.hidden_states = post_forward(forward_batch, output.hidden_states)

        self.block_forward.on_forward(hand_out)

    def verify(self, batch: ScheduleBatch, slots: VerifySlots, nodes: VerifyInput) -> VerifyOutput:
        spec_info = DFlashVerifyInput(
            draft_token=nodes.tokens.flatten(),
            positions=nodes.positions.flatten(),
            draft_token_num=slots.width,
            custom_mask=nodes.mask,
            capture_hidden_mode=CaptureHiddenMode.FULL,
            kv_loc_plan=self.block_forward.plan(slots),
        )
        batch.out_cache_loc = slots.ids.flatten()
        forward_batch, _ = spec_info.prepare_for_verify(
            batch, self._worker, defer_metadata_init=True
        )
        forward_batch.seq_lens_cpu = slots.host_lengths + slots.width
        forward_batch.seq_lens_sum = int(forward_batch.seq_lens_cpu.sum())
        if slots.width == 1:
            forward_batch.forward_mode, forward_batch.spec_info = ForwardMode.DECODE, None
            forward_batch.seq_lens = slots.lengths + 1
        with self._widths.at(slots.width):
            output, replayed = self.block_forward(forward_batch)
        return VerifyOutput(output, nodes.positions, take_hidden(output), replayed, forward_batch)

    def commit_recurrent_states(self, batch: ScheduleBatch, lengths: Tensor, width: int) -> None:
        nodes = torch.arange(len(lengths) * width, dtype=torch.int32, device=lengths.device)
        commit_mamba_states_after_verify(self._worker, batch, lengths, nodes.view(-1, width), width)


def take_hidden(output: LogitsProcessorOutput) -> Tensor:
    """The hidden states, removed from `output` so that the scheduler does not copy them."""
    hidden, output.hidden_states = output.hidden_states, None
    return hidden
