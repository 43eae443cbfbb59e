"""The kinds of layer that take a tree. A mask shows each node its ancestors."""

from sglang_lilicorr.interfaces import Batch, OtherSlots, TargetRunner, VerifySlots
from sglang_lilicorr.kernels.commit import SlotBuffers, commit
from sglang_lilicorr.kernels.recurrence import MOST_NODES
from sglang_lilicorr.kernels.state_commit import commit_states
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.speculative.verify.strategy import Strategy
from sglang_lilicorr.tree.accept import AcceptResult


class Attention(Strategy):
    """The accepted path's KV moves into place. A chain's is there already."""

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        super().__init__(shape, target, state)
        self._buffers = self._window_buffers = None
        if shape.is_tree:
            self._buffers = SlotBuffers([*target.kv_buffers(), *state.slot_buffers()])
            if windows := target.window_kv_buffers():
                self._window_buffers = SlotBuffers(windows)

    def commit(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        if self._buffers is None or slots.width == 1:
            return
        commit(self._buffers, slots.ids, accepted.sources, accepted.lengths)
        if self._window_buffers is not None and (ids := others.window_ids) is not None:
            commit(self._window_buffers, ids, ids.gather(1, accepted.nodes), accepted.lengths)


class Recurrent(Attention):
    """A verify leaves the states alone, and keeps a trace from which the path's is rebuilt."""

    most_nodes = MOST_NODES

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        super().__init__(shape, target, state)
        self._pool = target.state_pool()

    def commit(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        super().commit(batch, slots, others, accepted)
        assert others.states is not None
        commit_states(self._pool, others.states, accepted.nodes, slots.lengths, accepted.ends)
