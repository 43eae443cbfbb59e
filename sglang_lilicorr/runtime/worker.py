"""The speculative worker that SGLang's scheduler drives."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, compute_position
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.utils import async_h2d
from torch import Tensor

from sglang_lilicorr.drafting.accept import accept
from sglang_lilicorr.runtime import hooks, patching
from sglang_lilicorr.runtime.block import Window
from sglang_lilicorr.runtime.drafter import Drafter
from sglang_lilicorr.runtime.launch import shape_of
from sglang_lilicorr.runtime.verifier import Verifier, take_taps

logger = logging.getLogger(__name__)

Publish = Callable[[Tensor], None]


class LiLiCorrWorker(BaseSpecWorker):
    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        patching.install(hooks.HOOKS)
        self._target_worker = target_worker
        self.model_runner = target_worker.model_runner
        self.shape = shape_of(get_spec())
        self.verifier = Verifier(self.shape, target_worker)
        self.drafter = Drafter(
            self.shape,
            self.model_runner,
            server_args=server_args,
            gpu_id=gpu_id,
            nccl_port=nccl_port,
        )
        self._draft_worker = self.drafter.worker
        self.draft_parallel_layout = self.drafter.layout
        logger.info(
            "LILICORR verifies a %s of %d tokens, up to %d deep.",
            "tree" if self.shape.is_tree else "chain",
            self.shape.width,
            self.shape.depth,
        )

    def alloc_memory_pool(self, **pools: Any) -> None:
        columns = pools["req_to_token_pool"].req_to_token.shape[1]
        if columns < self.model_runner.model_config.context_len + hooks.spare_columns():
            raise RuntimeError("SGLang sized its request table without LILICORR's spare columns.")
        self.drafter.alloc_memory_pool(**pools)

    def init_attention_backends(self) -> None:
        self.drafter.init_attention_backends()

    def init_cuda_graphs(self) -> None:
        self.verifier.check_capture()
        self.drafter.init_cuda_graphs()

    @property
    def spec_v2_attn_backends(self) -> tuple[Any, ...]:
        return self.model_runner.attn_backend, self.drafter.runner.attn_backend

    def weight_update_runners(self) -> list[Any]:
        """Weight updates are the target's. The drafter stays, and the output stays exact."""
        return []

    def report(self) -> dict[str, Any]:
        return asdict(self.shape) | {
            "draft_forwards": dict(self.drafter.forward.counts),
            "verify_forwards": dict(self.verifier.forward.counts),
        }

    def forward_batch_generation(
        self, batch: Any, on_publish: Publish | None = None, pp_proxy_tensors: None = None
    ) -> GenerationBatchResult:
        step = self._prefill if batch.forward_mode.is_extend() else self._decode
        return step(batch, on_publish or (lambda _lengths: None))

    def _prefill(self, batch: Any, publish: Publish) -> GenerationBatchResult:
        result = self.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=CaptureHiddenMode.FULL
        )
        seeds = self.verifier.agree(result.next_token_ids)
        result.new_seq_lens = batch.seq_lens
        publish(batch.seq_lens)

        # After every chunk, since the scheduler may put it in the prefix cache at once.
        starts = async_h2d(batch.prefix_lens, dtype=torch.int32, device=seeds.device)
        counts = async_h2d(batch.extend_lens, dtype=torch.int32, device=seeds.device)
        total = sum(batch.extend_lens)
        positions, _ = compute_position(
            self.model_runner.prefill_attention_backend_str, starts, counts, total
        )
        taps = take_taps(result.logits_output)[:total]
        last = counts.cumsum(0) - 1
        self.drafter.commit(taps, positions, batch.out_cache_loc, batch.req_pool_indices, last)
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=seeds, new_seq_lens=batch.seq_lens
        )
        return result

    def _decode(self, batch: Any, publish: Publish) -> GenerationBatchResult:
        # Under overlap scheduling, another stream made this tensor.
        batch.seq_lens.record_stream(torch.get_device_module(batch.device).current_stream())
        block = self.shape.block
        window = Window.of(batch, self.shape.width)

        tree = self.drafter.propose(window, batch.spec_info.bonus_tokens)
        verdict = self.verifier.pick(batch, window, tree)
        path = accept(tree, verdict.picks, self.shape.depth)
        taps = self.verifier.commit(batch, window, verdict, path)
        lengths = window.lengths + path.lengths
        publish(lengths)

        # Rows past a path's end fall in slots that the next block overwrites.
        last = torch.arange(-1, len(taps) - 1, block, device=taps.device) + path.lengths
        positions, slots = window.positions[:, :block].flatten(), window.slots[:, :block].flatten()
        self.drafter.commit(taps, positions, slots, window.rows, last)

        tokens = path.tokens.flatten()
        return GenerationBatchResult(
            logits_output=verdict.output,
            next_token_ids=tokens,
            accept_lens=path.lengths.int(),
            new_seq_lens=lengths,
            next_draft_input=make_draft_input_v2(bonus_tokens=tokens[last], new_seq_lens=lengths),
            can_run_cuda_graph=verdict.replayed,
            speculative_num_draft_tokens=self.shape.width,
            speculative_output_stride=block,
            extra_keep_alive_refs=[verdict.forward_batch],
        )
