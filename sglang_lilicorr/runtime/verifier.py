"""The target side of a step: one forward over the tree, then its state along the accepted path."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from sglang_lilicorr.drafting.accept import Path
from sglang_lilicorr.drafting.layout import lay_out
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.runtime.block import BlockForward, Tail, Window
from sglang_lilicorr.runtime.shape import DraftShape
from sglang_lilicorr.runtime.widths import CapturedWidths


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
        self._widths = CapturedWidths(self.runner)
        if shape.is_tree and (self.runner.sliding_window_size or 0) > 0:
            raise LiLiCorrError(
                "The target has a sliding window that its configuration does not state, and "
                "cannot verify a tree. Add --speculative-eagle-topk 1."
            )

    def capture(self, widths: list[int]) -> None:
        if (widest := self.forward.graphs) is None:
            return
        for width in sorted(widths, reverse=True):
            if width != self.shape.width:
                self._widths.capture(width, widest, tokens=width)
            with self._widths.at(width):
                self.forward.check_capture(width)
                has_mask = hasattr(self.forward.graphs, "lilicorr_captured_mask")
            if self.shape.is_tree and width > 1 and not has_mask:
                raise LiLiCorrError(
                    f"{type(widest).__name__} captured the target without the tree mask. "
                    "Add --speculative-eagle-topk 1 or --disable-cuda-graph."
                )

    def verify(self, batch: Any, window: Window, tree: Tree) -> Verdict:
        """The target's logits after each of the tree's first `window.width` nodes."""
        # FlashInfer plans from host lengths L under a mask, and from L + width without one.
        is_masked = self.shape.is_tree and window.width > 1
        host_lengths = window.host_lengths(0 if is_masked else window.width)
        total = int(host_lengths.sum())
        if is_masked:
            tokens, positions, mask = lay_out(tree, window.width, window.lengths, total)
        else:
            tokens, positions, mask = tree.tokens.contiguous(), window.positions, None
        verify_input = DFlashVerifyInput(
            draft_token=tokens.flatten(),
            positions=positions.flatten(),
            draft_token_num=window.width,
            custom_mask=mask,
            capture_hidden_mode=CaptureHiddenMode.FULL,
            kv_loc_plan=window.plan(self.runner),
        )
        committed = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu, batch.seq_lens_sum = host_lengths, total
        batch.out_cache_loc = window.slots.flatten()
        forward_batch, _ = verify_input.prepare_for_verify(
            batch, self.worker, defer_metadata_init=True
        )
        batch.seq_lens_cpu, batch.seq_lens_sum = committed
        if window.width == 1:
            forward_batch.forward_mode, forward_batch.spec_info = ForwardMode.DECODE, None
            forward_batch.seq_lens = window.lengths + 1

        with self._widths.at(window.width):
            result = self.forward(forward_batch)
        return Verdict(result.logits_output, positions, forward_batch, result.can_run_graph)

    def commit(self, batch: Any, window: Window, verdict: Verdict, path: Path) -> None:
        """Leave the target as if it had decoded `path`."""
        if not self.shape.is_tree:
            nodes = torch.arange(path.nodes.numel(), dtype=torch.int32, device=path.nodes.device)
            commit_mamba_states_after_verify(
                self.worker, batch, path.lengths, nodes.view_as(path.nodes), window.width
            )
        elif window.width > 1:
            pool = self.runner.token_to_kv_pool
            pool.move_kv_cache(window.slots.flatten(), path.sources.flatten())
        if batch.return_logprob:
            logits = verdict.output.next_token_logits.unflatten(0, path.nodes.shape)
            on_path = logits.take_along_dim(path.nodes.unsqueeze(-1), dim=1)
            verdict.output.next_token_logits = on_path.flatten(0, 1)
            tokens = path.tokens.flatten()
            compute_spec_logprobs(batch, verdict.output, tokens, chain_stride=window.width)
