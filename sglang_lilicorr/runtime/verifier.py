"""The target side of a step: one forward over the tree, then its state along the accepted path."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.layers.logprob_processor import compute_spec_logprobs
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.spec_tp_sync import SpecTpSync, SpecTpSyncSite
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from sglang_lilicorr.drafting.accept import Path
from sglang_lilicorr.drafting.tree import Tree, pack_mask
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.runtime import sampling
from sglang_lilicorr.runtime.block import BlockForward, Window
from sglang_lilicorr.runtime.shape import DraftShape


class Verdict(NamedTuple):
    picks: Tensor
    """[N, Q]: the target's token after each node."""
    output: Any
    """SGLang's logits output, with a row for each node."""
    forward_batch: Any
    replayed: bool


class Verifier:
    def __init__(self, shape: DraftShape, target_worker: Any) -> None:
        self.shape = shape
        self.worker = target_worker
        self.runner = target_worker.model_runner
        self.forward = BlockForward(self.runner, shape.width)
        self._ranks = SpecTpSync(get_dp_tp_group())
        if shape.is_tree and (self.runner.sliding_window_size or 0) > 0:
            raise LiLiCorrError(
                "The target has a sliding window that its configuration does not state, and "
                "cannot verify a tree. Add --speculative-eagle-topk 1."
            )

    def check_capture(self) -> None:
        self.forward.check_capture()
        graphs = self.forward.graphs
        if self.shape.is_tree and graphs and not hasattr(graphs, "lilicorr_captured_mask"):
            raise LiLiCorrError(
                f"{type(graphs).__name__} captured the target without the tree mask. "
                "Add --speculative-eagle-topk 1 or --disable-cuda-graph."
            )

    def agree(self, tokens: Tensor) -> Tensor:
        """Every tensor-parallel rank takes rank 0's draw."""
        return self._ranks.sync(SpecTpSyncSite.DFLASH_TARGET, tokens)

    def pick(self, batch: Any, window: Window, tree: Tree) -> Verdict:
        width = self.shape.width
        positions = window.lengths.unsqueeze(1) + tree.depths
        # FlashInfer plans from host lengths L under a mask, and from L + width without one.
        host_lengths = window.host_lengths(0 if self.shape.is_tree else width)
        total = int(host_lengths.sum())
        mask = pack_mask(tree.ancestors, window.lengths, total) if self.shape.is_tree else None
        verify_input = DFlashVerifyInput(
            draft_token=tree.tokens.flatten(),
            positions=positions.flatten(),
            draft_token_num=width,
            custom_mask=mask,
            capture_hidden_mode=CaptureHiddenMode.FULL,
            kv_loc_plan=window.plan(self.runner, width),
        )
        committed = batch.seq_lens_cpu, batch.seq_lens_sum
        batch.seq_lens_cpu, batch.seq_lens_sum = host_lengths, total
        batch.out_cache_loc = window.slots.flatten()
        forward_batch, _ = verify_input.prepare_for_verify(
            batch, self.worker, defer_metadata_init=True
        )
        batch.seq_lens_cpu, batch.seq_lens_sum = committed

        result = self.forward(forward_batch)
        output = result.logits_output
        picks = sampling.pick(self.runner.sampler, output.next_token_logits, positions, batch)
        return Verdict(self.agree(picks), output, forward_batch, result.can_run_graph)

    def commit(self, batch: Any, window: Window, verdict: Verdict, path: Path) -> Tensor:
        """Leave the target as if it had decoded `path`; return the path's tapped states, flat."""
        requests, width = window.slots.shape
        starts = torch.arange(0, requests * width, width, device=path.nodes.device)
        index = path.nodes + starts.unsqueeze(1)
        if self.shape.is_tree:
            self.runner.token_to_kv_pool.move_kv_cache(*window.moves(path.nodes))
        else:
            commit_mamba_states_after_verify(
                self.worker, batch, path.lengths.int(), index.int(), width
            )
        if batch.return_logprob:
            picks = verdict.picks.flatten()
            compute_spec_logprobs(batch, verdict.output, picks, accept_index=index)
        return take_taps(verdict.output)[index.flatten()]


def take_taps(output: Any) -> Tensor:
    """The tapped states, removed from `output` so that the scheduler does not copy them."""
    taps, output.hidden_states = output.hidden_states, None
    return taps
