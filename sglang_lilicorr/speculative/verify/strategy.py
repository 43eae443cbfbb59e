"""Defines what the step needs for each kind of target layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from sglang_lilicorr.interfaces import Batch, OtherSlots, TargetRunner, VerifyInput, VerifySlots
from sglang_lilicorr.speculative.shape import DraftShape
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.tree.accept import AcceptResult
from sglang_lilicorr.tree.growth import Tree
from sglang_lilicorr.tree.layout import lay_out


class Strategy:
    """Lays a draft out for the target's forward, and afterwards commits the accepted path.

    This base class commits nothing. That is right for a chain on attention layers, since the KV of
    its accepted nodes is already in the right slots.
    """

    why_no_tree: ClassVar[str | None] = None
    """If set, the launch narrows the draft to a chain, and logs this reason."""
    most_nodes: ClassVar[int | None] = None
    """The widest tree that the layers can verify, if they have a limit."""
    pauses_by_decoding: ClassVar[bool] = True
    """Whether a step without a draft is a plain decode. Otherwise it verifies one node."""

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        self._target = target

    @contextmanager
    def lay_out(self, slots: VerifySlots, tree: Tree) -> Iterator[VerifyInput]:
        """Yield the inputs for the first `slots.width` nodes. The masks are set in this context."""
        masks = self._target.tree_masks if slots.width > 1 else []
        # Without a mask the draft is a chain, in which each node's position is that of its slot.
        tokens = tree.tokens[:, : slots.width]
        positions = slots.positions
        with ExitStack() as cleanup:
            for mask in masks:
                tokens, positions, cells = lay_out(tree, slots.width, slots.lengths, mask)
                cleanup.callback(mask.erase, cells)
            yield VerifyInput(tokens.contiguous(), positions)

    def commit(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        """Leave the target as if it had decoded the accepted path."""

    def warm_up(
        self, batch: Batch, slots: VerifySlots, other_slots: OtherSlots, accepted: AcceptResult
    ) -> None:
        """Compile the commit's kernels. The slots are padding, and no forward has run."""
        self.commit(batch, slots, other_slots, accepted)
