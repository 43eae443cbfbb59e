"""The target side of a step: one forward over the tree, then its state along the accepted path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.layout import lay_out
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.v0_5.attention.choice import StepBackends
from sglang_lilicorr.host.v0_5.attention.mask import tree_mask
from sglang_lilicorr.host.v0_5.widths import Widths
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.slots import BlockForward, Tail, Window


class Verdict(NamedTuple):
    output: Any
    """SGLang's logits output, with a row for each node."""
    positions: Tensor
    """[N, Q]"""
    forward_batch: Any
    replayed: bool


class Verifier:
    def __init__(self, shape: DraftShape, target_worker: Any, tail: Tail) -> None:
        self.shape = shape
        self.worker = target_worker
        self.runner = target_worker.model_runner
        self.forward = BlockForward(self.runner, tail)
        self._widths = Widths(self.runner)
        if shape.is_tree and (self.runner.sliding_window_size or 0) > 0:
            raise LiLiCorrError(
                "The target has a sliding window that its configuration does not state, and "
                "cannot verify a tree. Add --speculative-eagle-topk 1."
            )

    def add_widths(self, widths: list[int], backends: StepBackends) -> None:
        widest = self.forward.graphs
        if self.shape.is_tree:
            self._mask = tree_mask(self.runner.attn_backend, self.shape.width)
        for width in sorted(widths, reverse=True):
            if width != self.shape.width:
                self._widths.add(width, backends.verify if width > 1 else backends.paused, widest)
            with self._widths.at(width):
                self.forward.check_capture(width)
                has_mask = widest is None or hasattr(self.forward.graphs, "lilicorr_captured_mask")
            if self.shape.is_tree and width > 1 and not has_mask:
                raise LiLiCorrError(
                    f"{type(widest).__name__} captured the target without the tree mask. "
                    "Add --speculative-eagle-topk 1 or --disable-cuda-graph."
                )

    @contextmanager
    def laid_out(
        self, window: Window, tree: Tree
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """The tokens, positions and mask of the tree's first `window.width` nodes."""
        if not self.shape.is_tree or window.width == 1:
            yield tree.tokens.contiguous(), window.positions, None
            return
        tokens, positions, cells = lay_out(tree, window.width, window.lengths, self._mask)
        try:
            yield tokens, positions, self._mask.buffer
        finally:
            self._mask.erase(cells)

    def verify(self, batch: Any, window: Window, tree: Tree) -> Verdict:
        """The target's logits after each of the tree's first `window.width` nodes."""
        with self.laid_out(window, tree) as (tokens, positions, mask):
            verify_input = DFlashVerifyInput(
                draft_token=tokens.flatten(),
                positions=positions.flatten(),
                draft_token_num=window.width,
                custom_mask=mask,
                capture_hidden_mode=CaptureHiddenMode.FULL,
                kv_loc_plan=window.plan(self.runner),
            )
            forward_batch = self._forward_batch(batch, window, verify_input)
            with self._widths.at(window.width):
                result = self.forward(forward_batch)
        return Verdict(result.logits_output, positions, forward_batch, result.can_run_graph)

    def _forward_batch(
        self, batch: ScheduleBatch, window: Window, verify_input: DFlashVerifyInput
    ) -> ForwardBatch:
        committed = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu = window.host_lengths(window.width)
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        batch.out_cache_loc = window.slots.flatten()
        forward_batch, _ = verify_input.prepare_for_verify(
            batch, self.worker, defer_metadata_init=True
        )
        batch.seq_lens_cpu, batch.seq_lens_sum = committed
        if window.width == 1:
            forward_batch.forward_mode, forward_batch.spec_info = ForwardMode.DECODE, None
            forward_batch.seq_lens = window.lengths + 1
        return forward_batch

    def commit_states(self, batch: Any, path: AcceptResult) -> None:
        """Leave the recurrent layers, which take only chains, as if they had decoded `path`."""
        if not self.shape.is_tree:
            nodes = torch.arange(path.nodes.numel(), dtype=torch.int32, device=path.nodes.device)
            commit_mamba_states_after_verify(
                self.worker, batch, path.lengths, nodes.view_as(path.nodes), path.nodes.shape[1]
            )
