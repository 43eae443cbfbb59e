"""The draft side of a step: block forward, head, lookup and tree."""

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

from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.drafting.lookup import graft
from sglang_lilicorr.drafting.rejection import Proposal, sample_chain
from sglang_lilicorr.drafting.tree import Tree, chain, grow
from sglang_lilicorr.drafting.width import Mode
from sglang_lilicorr.host.compat import ALGORITHM
from sglang_lilicorr.host.v0_5 import draft_model, ranks
from sglang_lilicorr.host.v0_5.launch import staging
from sglang_lilicorr.model.embedding import slot_rows
from sglang_lilicorr.speculative.envs import Switches
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.slots import BlockForward, Window
from sglang_lilicorr.speculative.state import DraftMemory


class Drafter:
    def __init__(self, shape: DraftShape, target: Any, **worker_args: Any) -> None:
        self.shape = shape
        config = staging.settings(get_spec().speculative_draft_model_path)
        self._rows = shape.block - config.sample_from_anchor
        switches = Switches.read()
        self.looks_up = shape.is_tree if switches.lookup is None else switches.lookup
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
        self.model.set_block_size(self._rows)
        self.model.borrow_from(target.model, shape.depth)
        self._is_mrope = target.model_config.model_is_mrope
        self.forward = BlockForward(self.runner, tail=self._grow)
        self._spec_info = make_draft_block_spec_info(
            draft_token_num=self._rows, device=self.runner.device
        )

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        """Attention backends read the shape from globals. The draft's must see a plain block."""
        with (
            draft_pp_context(),
            draft_tp_context(self.layout),
            get_spec().override(speculative_eagle_topk=1, speculative_num_draft_tokens=self._rows),
        ):
            yield

    def alloc_memory_pool(self, **pools: Any) -> None:
        with draft_tp_context(self.layout):
            self.worker.alloc_memory_pool(**pools)
        self.memory = DraftMemory(self.runner, self._is_mrope)
        rows, width = len(self.memory.anchors), self.shape.width
        slots, topk = self.shape.depth, self.model.drafter_config.topk
        # A graph's results must land at fixed addresses.
        with torch.device(self.runner.device):
            self._tree = chain(torch.zeros(rows, width, dtype=torch.long))
            candidates = torch.zeros(rows, slots, topk + self.looks_up, dtype=torch.long)
            steps = torch.zeros(*candidates.shape, candidates.shape[-1], dtype=torch.float32)
        self._context = self.memory.anchors.new_empty(rows * width, self.memory.anchors.shape[1])
        self._lattice = Lattice(candidates, steps)

    def init_attention_backends(self) -> None:
        with self._set_up():
            self.worker.init_attention_backends()

    def capture(self) -> None:
        """One set of graphs serves every width, since a tree's first nodes are a narrower tree."""
        with self._set_up():
            self.worker.init_cuda_graphs()
            self.forward.check_capture(self._rows)

    def propose(self, batch: Any, mode: Mode) -> tuple[Tree, Proposal | None]:
        """A tree after each request's seed, of which `mode.width` nodes hold until the next."""
        seeds = batch.spec_info.bonus_tokens
        if mode.width > 1:
            self._draft(Window.of(batch, self._rows), seeds)
        return self.last_draft(batch, mode, seeds)

    def last_draft(self, batch: Any, mode: Mode, seeds: Tensor) -> tuple[Tree, Proposal | None]:
        requests = len(seeds)
        tree = Tree(*(part[:requests] for part in self._tree))
        if mode.width == 1:
            return tree.first(1)._replace(tokens=seeds.unsqueeze(1)), None
        if not mode.sampled:
            return tree, None
        lattice = Lattice(*(part[:requests] for part in self._lattice))
        uniforms = ranks.agree(torch.rand_like(lattice.log_probs[:, : mode.width - 1, 0]))
        return sample_chain(seeds, lattice, mode.width, batch.sampling_info.temperatures, uniforms)

    def first_guesses(self, requests: int) -> Tensor:
        """The backbone's best token after each seed of the last draft."""
        return self._lattice.tokens[:requests, 0, 0]

    def _draft(self, window: Window, seeds: Tensor) -> None:
        requests, block = window.slots.shape
        input_ids = seeds.new_full((requests, block), self.model.drafter_config.mask_token_id)
        input_ids[:, 0] = seeds
        host_lengths = window.host_lengths(block)
        forward_batch = ForwardBatch(
            forward_mode=ForwardMode.TARGET_VERIFY,
            batch_size=requests,
            input_ids=input_ids.flatten(),
            positions=self.memory.temporal(window.positions.flatten(), window.rows),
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
        window.plan(self.runner).bind(forward_batch, self.runner.kv_index_translator)
        with draft_tp_context(self.layout):
            self.forward(forward_batch)

    @torch.no_grad()
    def _grow(self, output: Any, forward_batch: Any) -> None:
        """The tail of the draft's forward: head, lookup and tree."""
        requests, block, width = forward_batch.batch_size, self._rows, self.shape.width
        hidden = output.hidden_states.unflatten(0, (requests, block))
        slot_hidden = slot_rows(hidden, self.model.drafter_config)
        anchors = self.memory.anchors[forward_batch.req_pool_indices]
        seeds = forward_batch.input_ids[::block]
        lattice = Lattice(*map(ranks.agree, self.model.lattice(slot_hidden, anchors, seeds)))
        if self.looks_up:
            lattice = graft(lattice, self.memory.look_up(forward_batch, width - 1))
        tree = grow(seeds, lattice, width, self.shape.fanout)
        for buffer, part in zip((*self._tree, *self._lattice), (*tree, *lattice), strict=True):
            corner = tuple(
                slice(min(sizes)) for sizes in zip(buffer.shape, part.shape, strict=True)
            )
            buffer[corner].copy_(part[corner])

    def absorb(self, output: Any, forward_batch: Any) -> None:
        """The tail of the target's forward: every node enters the memory, and its taps become its
        context row. So a commit only moves slots, and the memory is whole after a pause."""
        positions = self.memory.temporal(forward_batch.positions, forward_batch.req_pool_indices)
        parts = forward_batch.input_ids, positions, forward_batch.out_cache_loc
        context = self.write(output.hidden_states, *parts)
        # Each graph would otherwise keep rows of its own.
        output.hidden_states = self._context[: len(context)].copy_(context)

    def write(self, taps: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        with draft_tp_context(self.layout):
            return self.memory.write(taps[: len(slots)], tokens, positions, slots)
