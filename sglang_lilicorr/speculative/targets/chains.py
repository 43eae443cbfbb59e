"""The kinds of layer that take only a chain."""

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.host.api import Batch, VerifySlots
from sglang_lilicorr.speculative.targets.strategy import Strategy


class Recurrent(Strategy):
    why_no_tree = "the target's recurrent (Mamba or gated-delta) layers keep one state a request"

    def commit(self, batch: Batch, slots: VerifySlots, accepted: AcceptResult) -> None:
        self._target.commit_recurrent_states(batch, accepted.lengths, slots.width)


class SlidingWindow(Strategy):
    why_no_tree = "the target's sliding windows go by a node's index instead of its depth"


class LatentAttention(Strategy):
    why_no_tree = "trees are not implemented for the target's latent attention (MLA)"


class SparseAttention(Strategy):
    why_no_tree = "trees are not implemented for the target's sparse attention or attention sinks"
