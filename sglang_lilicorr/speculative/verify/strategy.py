"""What a step asks of a strategy. As it stands, it leaves nothing to commit, as a chain does."""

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
    why_no_tree: ClassVar[str | None] = None
    """If set, the launch narrows the draft to a chain, and logs this reason."""
    most_nodes: ClassVar[int | None] = None
    pauses_by_decoding: ClassVar[bool] = True
    """Whether a step without a draft is a plain decode. Otherwise it verifies one node."""

    def __init__(self, shape: DraftShape, target: TargetRunner, state: DraftState) -> None:
        self._target = target

    @contextmanager
    def lay_out(self, slots: VerifySlots, tree: Tree) -> Iterator[VerifyInput]:
        """The target's inputs for the first `slots.width` nodes. Masks hold inside the context."""
        masks = self._target.tree_masks if slots.width > 1 else []
        tokens, positions = tree.tokens[:, : slots.width], slots.positions
        with ExitStack() as written:
            for mask in masks:
                tokens, positions, cells = lay_out(tree, slots.width, slots.lengths, mask)
                written.callback(mask.erase, cells)
            yield VerifyInput(tokens.contiguous(), positions)

    def commit(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        """Leave the target as if it had decoded the accepted path."""

    def warm_up(
        self, batch: Batch, slots: VerifySlots, others: OtherSlots, accepted: AcceptResult
    ) -> None:
        """Compile the commit's kernels. The slots are padding, and no forward has run."""
        self.commit(batch, slots, others, accepted)
