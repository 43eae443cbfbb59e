"""The speculative worker that SGLang's scheduler drives."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, compute_position
from sglang.srt.model_executor.model_runner import SamplingPrewarmResult
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.utils import async_h2d
from torch import Tensor

from sglang_lilicorr.drafting.accept import AcceptResult, accept
from sglang_lilicorr.drafting.width import Mode
from sglang_lilicorr.host import patching
from sglang_lilicorr.host.v0_5 import ranks, worker_patches
from sglang_lilicorr.host.v0_5.attention.choice import step_backends
from sglang_lilicorr.host.v0_5.launch.speculative import modes_of, shape_of
from sglang_lilicorr.host.v0_5.launch.targets import kv_buffers
from sglang_lilicorr.host.v0_5.rehearsal import rehearse
from sglang_lilicorr.host.v0_5.sampling.grammar import Barrier
from sglang_lilicorr.host.v0_5.sampling.logprobs import add_logprobs
from sglang_lilicorr.host.v0_5.scheduler.admission import spare_columns
from sglang_lilicorr.host.v0_5.target_runner import Verdict, Verifier
from sglang_lilicorr.kernels.commit import SlotBuffers, commit
from sglang_lilicorr.speculative import reserve
from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.speculative.envs import Switches
from sglang_lilicorr.speculative.monitor import Watch
from sglang_lilicorr.speculative.sampling import sampler as sampling
from sglang_lilicorr.speculative.slots import Window
from sglang_lilicorr.speculative.width_controller import Pacer

logger = logging.getLogger(__name__)

Publish = Callable[[Tensor], None]


class LiLiCorrWorker(BaseSpecWorker):
    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        patching.install(worker_patches.HOOKS)
        self._target_worker = target_worker
        self.model_runner = target_worker.model_runner
        self.shape = shape_of(get_spec())
        modes = self._modes = modes_of(server_args, self.shape)
        self._backends = step_backends(server_args)
        self.widths = [mode.width for mode in modes if not mode.sampled]
        self.pacer = Pacer(modes, bool(Switches.read().sampled_chain), self.model_runner.device)
        self.watch = Watch(server_args, self.model_runner.device)
        self.drafter = Drafter(
            self.shape,
            self.model_runner,
            server_args=server_args,
            gpu_id=gpu_id,
            nccl_port=nccl_port,
        )
        self.verifier = Verifier(self.shape, target_worker, tail=self.drafter.absorb)
        self._draft_worker = self.drafter.worker
        self.draft_parallel_layout = self.drafter.layout
        patching.install(reserve.hooks(reserve.demand_of(server_args, self.widths)))
        logger.info(
            "LILICORR verifies a %s of %s tokens, from %d drafted slots%s.",
            "tree" if self.shape.is_tree else "chain",
            " or ".join(map(str, self.widths)),
            self.shape.depth,
            " and context lookup" if self.drafter.looks_up else "",
        )

    def alloc_memory_pool(self, **pools: Any) -> None:
        columns = pools["req_to_token_pool"].req_to_token.shape[1]
        if columns < self.model_runner.model_config.context_len + spare_columns():
            raise RuntimeError("SGLang sized its request table without LILICORR's spare columns.")
        self.drafter.alloc_memory_pool(**pools)
        if self.shape.is_tree:
            targets = kv_buffers(self.model_runner.token_to_kv_pool)
            self._slot_buffers = SlotBuffers([*targets, *self.drafter.memory.slot_buffers()])

    def init_attention_backends(self) -> None:
        self.drafter.init_attention_backends()

    def init_cuda_graphs(self) -> None:
        self.verifier.add_widths(self.widths, self._backends)
        self.drafter.capture()

    def prewarm_sampling(self) -> SamplingPrewarmResult:
        rehearse(self.model_runner, self._modes, self._rehearse)
        return super().prewarm_sampling()

    @property
    def spec_v2_attn_backends(self) -> tuple[Any, ...]:
        return self.model_runner.attn_backend, self.drafter.runner.attn_backend

    @property
    def speculative_num_draft_tokens(self) -> int:
        """SGLang's gauge of this name reads it."""
        return self.pacer.usual.width

    def weight_update_runners(self) -> list[Any]:
        """Weight updates are the target's. The drafter stays, and the output stays exact."""
        return []

    def report(self) -> dict[str, Any]:
        return asdict(self.shape) | {
            "lookup": self.drafter.looks_up,
            "widths": self.widths,
            "steps": {str(mode): count for mode, count in sorted(self.pacer.steps.items())},
            "draft_forwards": dict(self.drafter.forward.counts),
            "verify_forwards": dict(self.verifier.forward.counts),
        }

    def forward_batch_generation(
        self,
        batch: Any,
        on_publish: Publish | None = None,
        pp_proxy_tensors: None = None,
        grammar_barrier: Barrier | None = None,
    ) -> GenerationBatchResult:
        self.pacer.tick(batch)
        self.watch.read()
        publish = on_publish or (lambda _lengths: None)
        if batch.forward_mode.is_extend():
            return self._prefill(batch, publish)
        return self._decode(batch, publish, grammar_barrier)

    def _prefill(self, batch: Any, publish: Publish) -> GenerationBatchResult:
        sampling.prepare_prefill(batch)
        result = self.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=CaptureHiddenMode.FULL
        )
        seeds = result.next_token_ids = ranks.agree(result.next_token_ids)
        result.new_seq_lens = batch.seq_lens
        publish(batch.seq_lens)

        # After every chunk, since the scheduler may put it in the prefix cache at once.
        starts = async_h2d(batch.prefix_lens, dtype=torch.int32, device=seeds.device)
        counts = async_h2d(batch.extend_lens, dtype=torch.int32, device=seeds.device)
        total = sum(batch.extend_lens)
        positions, _ = compute_position(
            self.model_runner.prefill_attention_backend_str, starts, counts, total
        )
        positions = self.drafter.memory.temporal_in_prefill(positions, batch)
        tokens = batch.input_ids.clamp(0, self.model_runner.model_config.vocab_size - 1)  # Images.
        taps = _take_hidden(result.logits_output)
        context = self.drafter.write(taps, tokens, positions, batch.out_cache_loc)
        self.drafter.memory.anchors[batch.req_pool_indices] = context[counts.cumsum(0) - 1]
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=seeds, new_seq_lens=batch.seq_lens
        )
        return result

    def _decode(
        self, batch: Any, publish: Publish, barrier: Barrier | None
    ) -> GenerationBatchResult:
        # Under overlap scheduling, another stream made this tensor.
        batch.seq_lens.record_stream(torch.get_device_module(batch.device).current_stream())
        mode = self.pacer.choose(batch)
        window = Window.of(batch, mode.width)

        tree, proposal = self.drafter.propose(batch, mode)
        picker = sampling.Picker(batch, window, tree, self.drafter.memory, barrier)
        verdict = self.verifier.verify(batch, window, tree)
        picks = picker.pick(self.model_runner.sampler, verdict, proposal)
        path = accept(tree, picks, window.slots, window.lengths)
        publish(path.ends)
        if picker.is_dead is not None:
            sampling.dead_ends.report(verdict.output, picker.is_dead.gather(1, path.nodes))
        self._commit(batch, window, verdict, path)

        return GenerationBatchResult(
            logits_output=verdict.output,
            next_token_ids=path.tokens.flatten(),
            accept_lens=path.lengths,
            new_seq_lens=path.ends,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=path.bonus_tokens, new_seq_lens=path.ends
            ),
            can_run_cuda_graph=verdict.replayed,
            speculative_num_draft_tokens=mode.width,
            speculative_output_stride=mode.width,
            extra_keep_alive_refs=[verdict.forward_batch],
        )

    def _commit(self, batch: Any, window: Window, verdict: Verdict, path: AcceptResult) -> None:
        self.verifier.commit_states(batch, path)
        self._keep(batch, window, verdict.output, path)
        self.drafter.memory.anchors[window.rows] = _take_hidden(verdict.output)[path.last]
        if self.shape.is_tree and window.width > 1:
            self.pacer.saw(path)
        if window.width > 1:
            guesses = self.drafter.first_guesses(len(batch.reqs))
            self.watch.saw(batch.reqs, guesses, path.tokens[:, 0])

    def _keep(
        self,
        batch: ScheduleBatch,
        window: Window,
        output: LogitsProcessorOutput,
        path: AcceptResult,
    ) -> None:
        """Put the accepted nodes' KV and logprobs in the order of the path."""
        if self.shape.is_tree and window.width > 1:
            commit(self._slot_buffers, window.slots, path.sources, path.lengths)
        if batch.return_logprob:
            add_logprobs(batch, output, path)

    def _rehearse(
        self, batch: ScheduleBatch, window: Window, mode: Mode, output: LogitsProcessorOutput
    ) -> None:
        tree, proposal = self.drafter.last_draft(batch, mode, window.rows)
        picker = sampling.Picker(batch, window, tree, self.drafter.memory, None)
        with self.verifier.laid_out(window, tree) as (_, positions, _):
            verdict = Verdict(output, positions, None, False)
        picks = picker.pick(self.model_runner.sampler, verdict, proposal)
        self._keep(batch, window, output, accept(tree, picks, window.slots, window.lengths))


def _take_hidden(output: Any) -> Tensor:
    """The hidden states, removed from `output` so that the scheduler does not copy them."""
    hidden, output.hidden_states = output.hidden_states, None
    return hidden
