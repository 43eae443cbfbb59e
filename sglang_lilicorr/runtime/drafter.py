"""The draft side of a step: block forward, head and tree, and the state that they read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
    enable_num_token_non_padded,
)
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.draft_parallel import resolve_draft_parallel_layout
from sglang.srt.speculative.draft_worker_common import (
    build_draft_tp_worker,
    make_draft_block_spec_info,
)
from sglang.srt.speculative.spec_utils import draft_pp_context, draft_tp_context
from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree, grow
from sglang_lilicorr.runtime import draft_model
from sglang_lilicorr.runtime.block import BlockForward, Window
from sglang_lilicorr.runtime.compat import ALGORITHM
from sglang_lilicorr.runtime.shape import DraftShape


class Drafter:
    def __init__(self, shape: DraftShape, target: Any, **worker_args: Any) -> None:
        self.shape = shape
        self.layout = resolve_draft_parallel_layout(
            draft_model.LiLiCorrTreeDraftModel.draft_parallel_spec, collapse_cp=True
        )
        draft_model.register()
        with self._set_up():
            self.worker = build_draft_tp_worker(
                target_model_config=target.model_config, algo_label=ALGORITHM, **worker_args
            ).draft_worker
        self.runner = self.worker.model_runner
        self.model = self.runner.model
        self.model.set_block_size(shape.block)
        self.model.borrow_from(target.model)
        self.forward = BlockForward(self.runner, shape.block)
        self._spec_info = make_draft_block_spec_info(
            draft_token_num=shape.block, device=self.runner.device
        )

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        """Attention backends read the shape from globals. The draft's must see a plain block."""
        with (
            draft_pp_context(),
            draft_tp_context(self.layout),
            get_spec().override(
                speculative_eagle_topk=1, speculative_num_draft_tokens=self.shape.block
            ),
        ):
            yield

    def alloc_memory_pool(self, **pools: Any) -> None:
        """The draft's KV has the target's slot ids, so prefix-cache hits are valid for both."""
        with draft_tp_context(self.layout):
            self.worker.alloc_memory_pool(**pools)
        rows, width = len(self.runner.req_to_token_pool.req_to_token), self.shape.width
        with torch.device(self.runner.device):
            # By request, not by batch row: a request keeps its anchor when the batch changes.
            self._anchors = torch.zeros(
                rows, self.model.config.hidden_size, dtype=self.runner.dtype
            )
            # A graph's results must land at fixed addresses.
            tokens, parents, depths = torch.zeros(3, rows, width, dtype=torch.long)
            ancestors = torch.zeros(rows, width, width, dtype=torch.bool)
        self._tree = Tree(tokens, parents, depths, ancestors)

    def init_attention_backends(self) -> None:
        with self._set_up():
            self.worker.init_attention_backends()

    def init_cuda_graphs(self) -> None:
        self.runner.capture_tail_hooks.append(
            lambda _graphs, output, forward_batch, _tokens: self._grow(output, forward_batch)
        )
        with self._set_up():
            self.worker.init_cuda_graphs()
        self.forward.check_capture()

    def propose(self, window: Window, seeds: Tensor) -> Tree:
        """The tree after each request's seed. It is valid until the next call."""
        requests, block = len(seeds), self.shape.block
        input_ids = seeds.new_full((requests, block), self.model.drafter_config.mask_token_id)
        input_ids[:, 0] = seeds
        host_lengths = window.host_lengths(block)
        forward_batch = ForwardBatch(
            forward_mode=ForwardMode.TARGET_VERIFY,
            batch_size=requests,
            input_ids=input_ids.flatten(),
            positions=window.positions[:, :block].flatten(),
            req_pool_indices=window.rows,
            seq_lens=window.lengths,
            seq_lens_cpu=host_lengths,
            seq_lens_sum=int(host_lengths.sum()),
            out_cache_loc=None,
            spec_algorithm=self.runner.spec_algorithm,
            spec_info=self._spec_info,
            capture_hidden_mode=CaptureHiddenMode.NULL,
            global_num_token_non_padded_cpu=requests * block,
        )
        if enable_num_token_non_padded():
            count = seeds.new_full((), requests * block, dtype=torch.int32)
            forward_batch.num_token_non_padded = count
        window.plan(self.runner, block).bind(forward_batch, self.runner.kv_index_translator)
        with draft_tp_context(self.layout):
            output = self.forward(forward_batch)
            if not output.can_run_graph:
                self._grow(output.logits_output, forward_batch)
        return Tree(*(part[:requests] for part in self._tree))

    @torch.no_grad()
    def _grow(self, output: Any, forward_batch: Any) -> None:
        """Head and tree. This is the tail of the captured graph, or follows an eager forward."""
        requests, block = forward_batch.batch_size, self.shape.block
        slot_hidden = output.hidden_states.unflatten(0, (requests, block))[:, 1:]
        lattice = self.model.lattice(slot_hidden, self._anchors[forward_batch.req_pool_indices])
        seeds = forward_batch.input_ids[::block]
        tree = grow(seeds, lattice, self.shape.width, self.shape.fanout)
        for buffer, part in zip(self._tree, tree, strict=True):
            buffer[:requests].copy_(part)

    def commit(
        self, taps: Tensor, positions: Tensor, slots: Tensor, rows: Tensor, last: Tensor
    ) -> None:
        """Add flat `taps` to the context. `last` indexes the final one of each request's."""
        with draft_tp_context(self.layout):
            context = self.model.write_context(taps, positions, slots, self.runner.token_to_kv_pool)
        self._anchors[rows] = context[last]
