"""Has the strategies for layers that take only a chain. They use SGLang's own verify throughout."""

from sglang_lilicorr.interfaces import Batch, OtherSlots, VerifySlots
from sglang_lilicorr.speculative.verify.strategy import Strategy
from sglang_lilicorr.tree.accept import AcceptResult


class StateForEachNode(Strategy):
    """Serves recurrent layers that our kernels do not cover. SGLang saves a state for each node."""

    why_no_tree = (
        "our tree kernels do not support the target's kind of recurrent state. If you set "
        "--enable-linear-replayssm, which changes that kind, leave it out. No other flag helps"
    )
    pauses_by_decoding = False

    def commit(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        self._target.commit_recurrent_states(batch, accepted.lengths, slots.width)

    def warm_up(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        """Do nothing, because SGLang's commit needs the metadata of a real forward."""


class SparseAttention(Strategy):
    """Serves sparse attention. A chain's KV is written in place, so there is nothing to commit."""

    why_no_tree = "the target's sparse attention takes no tree mask. No flag changes that"
    pauses_by_decoding = False
