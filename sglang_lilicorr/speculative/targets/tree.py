"""Full attention: a mask shows each node its ancestors, and the path's KV moves into place."""

from collections.abc import Iterator
from contextlib import contextmanager

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.layout import lay_out
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.host.api import Batch, TargetRunner, VerifyInput, VerifySlots
from sglang_lilicorr.kernels.commit import SlotBuffers, commit
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.speculative.targets.strategy import Strategy


class MaskedTree(Strategy):
    def __init__(self, target: TargetRunner, state: DraftState) -> None:
        super().__init__(target, state)
        self._buffers = SlotBuffers([*target.kv_buffers(), *state.slot_buffers()])

    @contextmanager
    def lay_out(self, slots: VerifySlots, tree: Tree) -> Iterator[VerifyInput]:
        if slots.width == 1:
            yield VerifyInput(tree.tokens.contiguous(), slots.positions, None)
            return
        mask = self._target.tree_mask
        tokens, positions, cells = lay_out(tree, slots.width, slots.lengths, mask)
        try:
            yield VerifyInput(tokens, positions, mask.buffer)
        finally:
            mask.erase(cells)

    def commit(self, batch: Batch, slots: VerifySlots, accepted: AcceptResult) -> None:
        self._move_kv(slots, accepted)

    def warm_up(self, slots: VerifySlots, accepted: AcceptResult) -> None:
        self._move_kv(slots, accepted)

    def _move_kv(self, slots: VerifySlots, accepted: AcceptResult) -> None:
        if slots.width > 1:
            commit(self._buffers, slots.ids, accepted.sources, accepted.lengths)
