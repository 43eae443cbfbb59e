"""Has the strategies for layers that take a tree, in which a mask shows each node its ancestors."""

from sglang_lilicorr.interfaces import Batch, OtherSlots, TargetRunner, VerifySlots
from sglang_lilicorr.kernels.commit import SlotBuffers, commit
from sglang_lilicorr.kernels.recurrence import MOST_NODES
from sglang_lilicorr.kernels.state_commit import commit_states
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.speculative.verify.strategy import Strategy
from sglang_lilicorr.tree.accept import AcceptResult


class Attention(Strategy):
    """Commits by moving the accepted nodes' KV into the slots that follow the root's."""

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        super().__init__(shape, target, state)
        self._buffers = None
        self._window_buffers = None
        if shape.is_tree:
            self._buffers = SlotBuffers([*target.kv_buffers(), *state.slot_buffers()])
            if windows := target.window_kv_buffers():
                self._window_buffers = SlotBuffers(windows)

    def commit(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        if self._buffers is None or slots.width == 1:
            return
        commit(self._buffers, slots.ids, accepted.sources, accepted.lengths)
        window_ids = other_slots.window_ids
        if self._window_buffers is not None and window_ids is not None:
            sources = window_ids.gather(1, accepted.nodes)
            commit(self._window_buffers, window_ids, sources, accepted.lengths)


class Recurrent(Attention):
    """Serves targets that mix attention with recurrent layers.

    The verify leaves the recurrent states alone, and keeps a trace of each node. The commit then
    replays the accepted path's traces onto the states.
    """

    most_nodes = MOST_NODES

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        super().__init__(shape, target, state)
        self._pool = target.state_pool()

    def commit(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        super().commit(batch, slots, other_slots, accepted)
        assert other_slots.states is not None
        commit_states(self._pool, other_slots.states, accepted.nodes, slots.lengths, accepted.ends)
