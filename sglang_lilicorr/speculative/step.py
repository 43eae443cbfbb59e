"""Runs one decode step: draft, verify, sample, accept, commit.

All shapes are fixed once the width is chosen, so the host only launches work and does not wait for
the device. The exceptions are grammars and custom logit processors, which need values on the host.
"""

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
from sglang_lilicorr.speculative.monitor import AcceptanceMonitor, StepNotes
from sglang_lilicorr.speculative.recorder import Recorder
from sglang_lilicorr.speculative.sampling.sampler import TreeSampler
from sglang_lilicorr.speculative.slots import read_slots
from sglang_lilicorr.speculative.state import MAX_BACKLOG, DraftState
from sglang_lilicorr.speculative.switch import reject_where_off, speculates
from sglang_lilicorr.speculative.verify import STRATEGIES
from sglang_lilicorr.speculative.window_search import WindowSearch
from sglang_lilicorr.tree.accept import AcceptResult, accept
from sglang_lilicorr.tree.calibration import Edges
from sglang_lilicorr.width.controller import WidthController

Publish = Callable[[Tensor], None]
"""Gives the scheduler the new lengths, so that it can prepare the next step during this one."""


class StepResult(NamedTuple):
    """Holds all that the worker needs to hand a step's tokens to the scheduler."""

    verified: VerifyOutput
    slots: VerifySlots
    accepted: AcceptResult
    is_dead: Tensor | None
    """[N, Q]: where on each accepted path no token was left to draw. None if that cannot happen."""
    notes: StepNotes | None = None
    """The monitor needs these back, with the step's tokens."""


class DecodeStep:
    """Owns the parts of the speculative step, and calls them in order for each decode batch."""

    def __init__(
        self,
        config: SpeculativeConfig,
        draft: DraftRunner,
        target: TargetRunner,
        sampler: Sampler,
        ranks: Ranks,
    ) -> None:
        self.config = config
        self.target = target
        self.state = DraftState(config, draft, ranks)
        self.drafter = Drafter(config, draft, self.state, ranks)
        self.strategy = STRATEGIES[config.layer_kind](config.shape, target, self.state)
        self.sampler = TreeSampler(sampler, self.state, ranks)
        self.widths = WidthController(
            config.widths, config.log_interval, ranks, draft.device, speculates
        )
        self.window_search = WindowSearch(draft, self.drafter, ranks, config.shape.width)
        self.monitor = AcceptanceMonitor(config, ranks)
        self.recorder = None
        if config.recording is not None and ranks.is_leader:
            self.recorder = Recorder(config, config.recording, draft)
        target.on_forward(self._after_verify)

    def before_forward(self, batch: Batch) -> None:
        """Learn from the steps that the device has finished. Call it before a prefill too."""
        self.widths.poll(batch)
        self.window_search.poll()
        if self.state.groups is not None:
            self.state.groups.before_forward(batch)

    def run(self, batch: Batch, publish: Publish, barrier: Barrier | None) -> StepResult:
        """Choose a width, take a step at that width, and learn from the result."""
        width = self.widths.choose(batch)
        # A pause for the load or a cap is not the window's fault, so it is not worth a duel.
        duel = None if self.widths.is_held_back() else self.window_search.plan(batch.reqs, width)
        # A draft needs all of the drafter's KV. A step without one can leave some unwritten.
        has_flushed = self.state.flush_backlog(beyond=0 if width > 1 or duel else MAX_BACKLOG)
        if duel:
            self.window_search.draft(duel, batch, width)
        if has_flushed or duel:
            self.widths.restart_clock(is_duel=duel is not None)

        edges, result = self.run_at(width, batch, publish, barrier)

        if self.config.shares_kv:
            # This step's KV may be copied elsewhere as soon as the scheduler has read its result.
            self.state.flush_backlog()
        if duel:
            self.window_search.observe(duel, edges, drawn=result.accepted.tokens[:, 0])
        if edges is not None:
            self.widths.observe(batch.reqs, result.accepted)
            self.drafter.learn(batch.reqs, edges, result.accepted)
        return result._replace(notes=self.monitor.observe(edges, self.widths.step_seconds()))

    def run_at(
        self, width: int, batch: Batch, publish: Publish, barrier: Barrier | None
    ) -> tuple[Edges | None, StepResult]:
        """Take one step at this width. Also return the uncalibrated lattice, if it drafts."""
        # 1. The drafter proposes a tree for each request.
        slots = read_slots(batch, width, self.config.shape.width)
        tree, edges = self.drafter.propose(batch, width)
        grammars = self.sampler.start_grammars(batch, tree.first(width), barrier)

        # 2. The target computes the logits after every node, in one forward.
        with self.strategy.lay_out(slots, tree) as nodes:
            verified = self.target.verify(batch, slots, nodes)
        record_paths = None
        if self.recorder is not None:
            logits = verified.logits_output.next_token_logits
            record_paths = self.recorder.verify(batch, slots, logits)

        # 3. The target draws a token after every node. The drafts that equal those are accepted.
        target_tokens, is_dead = self.sampler.sample(batch, slots, tree, verified, grammars)
        allowed_tree = reject_where_off(tree, batch.reqs)
        accepted = accept(allowed_tree, target_tokens, slots.ids, slots.lengths)
        publish(accepted.ends)

        # 4. Both models keep what they computed for the accepted path, and drop the rest.
        self.strategy.commit(batch, slots, verified.other_slots, accepted)
        self.state.commit(slots, verified.hidden, accepted)

        # 5. The remaining outputs are gathered along the accepted path.
        self.sampler.add_logprobs(batch, verified, accepted)
        if record_paths is not None:
            record_paths(accepted)
        is_dead_on_path = None if is_dead is None else is_dead.gather(1, accepted.nodes)
        return edges, StepResult(verified, slots, accepted, is_dead_on_path)

    def idle(self, batch: Batch) -> int:
        """Take the step of a DP-attention group that has no requests, and return its width."""
        width = self.widths.choose(batch)
        self.target.idle(batch, width)
        return width

    def rehearse(self, batch: Batch, width: int, output: LogitsOutput) -> None:
        """Run all that follows the verify forward, on a batch whose slots are padding.

        The server does this at start, so that kernels compile and a lack of memory shows before the
        first request. No model runs: the caller supplies the logits in `output`.
        """
        slots = read_slots(batch, width, self.config.shape.width)
        # The result is thrown away, so any integer for each request serves as its bonus token.
        tree, edges = self.drafter.last_draft(width, bonus_tokens=slots.rows)
        other_slots = self.target.other_slots(batch, slots)
        with self.strategy.lay_out(slots, tree) as nodes:
            no_hidden = output.next_token_logits[:0]
            verified = VerifyOutput(output, nodes.positions, no_hidden, other_slots)
        target_tokens, _ = self.sampler.sample(batch, slots, tree, verified, None)
        accepted = accept(tree, target_tokens, slots.ids, slots.lengths)
        self.strategy.warm_up(batch, slots, other_slots, accepted)
        self.sampler.add_logprobs(batch, verified, accepted)
        if edges is not None and self.config.calibrates:
            # With paths of length 0 there is nothing to learn, so this only loads the solver.
            self.drafter.calibration.learn(edges, edges.tokens[..., 0], accepted.lengths * 0)

    def _after_verify(self, verify: ForwardInputs, aux_hidden: Tensor) -> Tensor:
        """Take the target's aux hidden states of all nodes. This is part of the verify's graph."""
        if self.recorder is not None:
            self.recorder.keep_nodes(aux_hidden[: len(verify.input_ids)])
        return self.state.write_draft_kv(verify, aux_hidden)
