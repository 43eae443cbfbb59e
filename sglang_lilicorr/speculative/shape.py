"""Works out the shape of the draft tree from SGLang's flags and the drafter's geometry."""

from dataclasses import dataclass

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.tree.growth import max_width
from sglang_lilicorr.width.candidates import splits_evenly

_WIDTH = "--speculative-num-draft-tokens"
_DEPTH = "--speculative-num-steps"
_FANOUT = "--speculative-eagle-topk"


@dataclass(frozen=True)
class DraftShape:
    """Bounds the tree that is drafted for each request."""

    width: int
    """The most nodes that a step verifies for a request, the root included."""
    depth: int
    """The number of slots that the drafter fills."""
    fanout: int
    """The most children that a node may have."""

    @property
    def is_tree(self) -> bool:
        return self.fanout > 1

    @property
    def block(self) -> int:
        """The size of the drafter's block: the bonus token and the slots."""
        return self.depth + 1

    def as_chain(self) -> "DraftShape":
        return DraftShape(self.block, self.depth, 1)

    def aligned(self, ranks: int) -> "DraftShape":
        """Narrow the tree until padding its tokens to a multiple of `ranks` adds whole requests."""
        width = next(size for size in range(self.width, 0, -1) if splits_evenly(size, ranks))
        if width < 2:
            return self.as_chain()
        return DraftShape(width, min(self.depth, width - 1), self.fanout)


def resolve_shape(
    *,
    width: int | None,
    depth: int | None,
    fanout: int | None,
    slots: int,
    topk: int,
    most_nodes: int | None = None,
) -> DraftShape:
    """Check the three flags, and fill in those that are None.

    The drafter was trained for `slots` slots of `topk` candidates. `most_nodes` is the widest tree
    that the target's layers can verify, if they have a limit.
    """
    if fanout is None:
        fanout = topk
    if not 1 <= fanout <= topk:
        raise LiLiCorrError(
            f"{_FANOUT} is {fanout}, but the drafter has {topk} candidates a slot. "
            f"Use 1 for a chain, or up to {topk} for a tree."
        )
    if width is not None and width < 2:
        raise LiLiCorrError(
            f"{_WIDTH} is {width}, but that leaves no room for a draft, because "
            "it counts the token that the target drew last. Use 2 or more."
        )
    requested_nodes = max(width or 0, (depth or 0) + 1)
    if most_nodes and requested_nodes > most_nodes:
        raise LiLiCorrError(
            f"This target's layers verify at most {most_nodes} tokens a request. "
            f"Lower {_WIDTH} or {_DEPTH}, or leave them out."
        )
    if depth is None:
        node_limit = width or most_nodes
        depth = min(slots, node_limit - 1) if node_limit else slots
    if not 1 <= depth <= slots:
        raise LiLiCorrError(
            f"{_DEPTH} is {depth}, but the drafter was trained for {slots} slots. Use 1 to {slots}."
        )
    full_tree = max_width(depth, fanout)
    if width is None:
        width = min(2 * (slots + 1), full_tree, most_nodes or full_tree)
    if not depth < width <= full_tree:
        kind = f"a tree with {_FANOUT} {fanout}" if fanout > 1 else "a chain"
        nodes = f"{depth + 1} to {full_tree}" if fanout > 1 else f"exactly {full_tree}"
        raise LiLiCorrError(
            f"{_WIDTH} is {width}, but {kind} of {_DEPTH} {depth} has {nodes} nodes. "
            "Change one of these flags, or leave it out."
        )
    return DraftShape(width, depth, fanout)
