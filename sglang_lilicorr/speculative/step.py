"""One decode step: draft, verify, sample, accept, commit."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sglang_lilicorr.interfaces import (
    Barrier,
    Batch,
    DraftRunner,
    ForwardInputs,
    LogitsOutput,
    Ranks,
    Sampler,
    TargetRunner,
    VerifyOutput,
    VerifySlots,
)
from sglang_lilicorr.speculative.config import SpeculativeConfig
from sglang_lilicorr.speculative.drafter import Drafter
from sglang_lilicorr.speculative.monitor import AcceptanceMonitor
from sglang_lilicorr.speculative.recorder import Recorder
from sglang_lilicorr.speculative.sampling.sampler import TreeSampler
from sglang_lilicorr.speculative.slots import read_slots
from sglang_lilicorr.speculative.state import BACKLOG, DraftState
from sglang_lilicorr.speculative.switch import acceptable, speculates
from sglang_lilicorr.speculative.verify import STRATEGIES
from sglang_lilicorr.tree.accept import AcceptResult, accept
from sglang_lilicorr.tree.calibration import Edges
from sglang_lilicorr.width.controller import WidthController

Publish = Callable[[Tensor], None]
"""Gives the scheduler the new lengths, so that it can prepare the next step during this one."""


class StepResult(NamedTuple):
    verified: VerifyOutput
    slots: VerifySlots
    accepted: AcceptResult
    is_dead: Tensor | None
    """[N, Q], along each path: where no token was left to draw, if that can happen."""


class DecodeStep:
    def __init__(
        self,
        config: SpeculativeConfig,
        draft: DraftRunner,
        target: TargetRunner,
        sampler: Sampler,
        ranks: Ranks,
    ) -> None:
        self.config, self.target = config, target
        self.state = DraftState(config, draft, ranks)
        self.drafter = Drafter(config, draft, self.state, ranks)
        self.strategy = STRATEGIES[config.layer_kind](config.shape, target, self.state)
        self.sampler = TreeSampler(sampler, self.state, ranks)
        self.widths = WidthController(
            config.widths, config.log_interval, ranks, draft.device, target.graph_limit()
        )
        self.monitor = AcceptanceMonitor(config, ranks, draft.device)
        self.recorder = None
        if config.recording is not None and ranks.is_leader:
            self.recorder = Recorder(config, config.recording, draft)
        target.on_forward(self._after_verify)

    def run(self, batch: Batch, publish: Publish, barrier: Barrier | None) -> StepResult:
        width = self.widths.choose(batch, any(map(speculates, batch.reqs)))
        if self.state.flush_backlog(beyond=BACKLOG if width == 1 else 0):
            self.widths.restart_clock()
        edges, result = self.run_at(width, batch, publish, barrier)
        if self.config.shares_kv:  # The step's KV may leave as soon as its result is read.
            self.state.flush_backlog()
        if edges is not None:
            self.widths.observe(batch.reqs, result.accepted)
            self.drafter.learn(batch.reqs, edges, result.accepted)
            self.monitor.observe(batch.reqs, edges, result.accepted)
        return result

    def run_at(
        self, width: int, batch: Batch, publish: Publish, barrier: Barrier | None
    ) -> tuple[Edges | None, StepResult]:
        slots = read_slots(batch, width, self.config.shape.width)
        tree, edges = self.drafter.propose(batch, width)
        grammars = self.sampler.start_grammars(batch, tree.first(width), barrier)
        with self.strategy.lay_out(slots, tree) as nodes:
            verified = self.target.verify(batch, slots, nodes)
        logits = verified.logits_output.next_token_logits
        record = self.recorder and self.recorder.verify(batch, slots, logits)
        tokens, is_dead = self.sampler.sample(batch, slots, tree, verified, grammars)
        accepted = accept(acceptable(tree, batch.reqs), tokens, slots.ids, slots.lengths)
        publish(accepted.ends)

        self.strategy.commit(batch, slots, verified.other_slots, accepted)
        self.state.commit(slots, verified.hidden, accepted)
        self.sampler.add_logprobs(batch, verified, accepted)
        if record:
            record(accepted)
        on_path = None if is_dead is None else is_dead.gather(1, accepted.nodes)
        return edges, StepResult(verified, slots, accepted, on_path)

    def _after_verify(self, verify: ForwardInputs, aux_hidden: Tensor) -> Tensor:
        """Inside its graph."""
        if self.recorder is not None:
            self.recorder.keep_nodes(aux_hidden[: len(verify.input_ids)])
        return self.state.write_draft_kv(verify, aux_hidden)

    def idle(self, batch: Batch) -> int:
        """Under DP attention, the step of a group without requests. Return its width."""
        self.target.idle(
            batch, width := self.widths.choose(batch, any(map(speculates, batch.reqs)))
        )
        return width

    def before_forward(self, batch: Batch) -> None:
        """Of a prefill too. Learn from the steps that the device has finished, without waiting."""
        self.widths.poll(batch)
        self.monitor.poll()

    def rehearse(self, batch: Batch, width: int, output: LogitsOutput) -> None:
        """All that follows the verify forward, for a batch whose slots are padding."""
        slots = read_slots(batch, width, self.config.shape.width)
        tree, edges = self.drafter.last_draft(width, slots.rows)
        others = self.target.other_slots(batch, slots)
        with self.strategy.lay_out(slots, tree) as nodes:
            verified = VerifyOutput(output, nodes.positions, output.next_token_logits[:0], others)
        tokens, _ = self.sampler.sample(batch, slots, tree, verified, None)
        accepted = accept(tree, tokens, slots.ids, slots.lengths)
        self.strategy.warm_up(batch, slots, others, accepted)
        self.sampler.add_logprobs(batch, verified, accepted)
        if edges is not None and self.config.calibrates:  # With no label, it only loads the solver.
            self.drafter.calibration.learn(edges, edges.tokens[..., 0], accepted.lengths * 0)
