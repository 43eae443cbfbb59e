"""The kinds of layer that take only a chain. All their forwards are SGLang's own verifies."""

from sglang_lilicorr.interfaces import Batch, OtherSlots, VerifySlots
from sglang_lilicorr.speculative.verify.strategy import Strategy
from sglang_lilicorr.tree.accept import AcceptResult


class StateForEachNode(Strategy):
    why_no_tree = (
        "our kernels lack the target's kind of recurrent state. No flag gives a tree, unless it "
        "is --enable-linear-replayssm that changes the kind"
    )
    pauses_by_decoding = False

    def commit(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        self._target.commit_recurrent_states(batch, accepted.lengths, slots.width)

    def warm_up(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        """SGLang's commit reads a forward's metadata."""


class SparseAttention(Strategy):
    why_no_tree = "the target's sparse attention takes no tree mask. No flag gives a tree"
    pauses_by_decoding = False
