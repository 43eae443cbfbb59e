"""What a step asks of a strategy. As it stands, it serves a chain on causal attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from sglang_lilicorr.drafting.accept import AcceptResult
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.host.api import Batch, TargetRunner, VerifyInput, VerifySlots
from sglang_lilicorr.speculative.state import DraftState


class Strategy:
    why_no_tree: ClassVar[str | None] = None
    """If set, the launch narrows the draft to a chain, and logs this reason."""

    def __init__(self, target: TargetRunner, state: DraftState) -> None:
        self._target = target

    @contextmanager
    def lay_out(self, slots: VerifySlots, tree: Tree) -> Iterator[VerifyInput]:
        """The target's inputs for the first `slots.width` nodes. They hold inside the context."""
        yield VerifyInput(tree.tokens.contiguous(), slots.positions, None)

    def commit(self, batch: Batch, slots: VerifySlots, accepted: AcceptResult) -> None:
        """Leave the target as if it had decoded the accepted path. A chain's KV is in place."""

    def warm_up(self, slots: VerifySlots, accepted: AcceptResult) -> None:
        """Compile the commit's kernels. The slots are padding, and there is no real batch."""
