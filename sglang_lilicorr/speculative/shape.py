"""The draft's shape, from SGLang's flags and the drafter's geometry."""

from dataclasses import dataclass

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.tree.growth import max_width
from sglang_lilicorr.width.candidates import splits_evenly

_WIDTH = "--speculative-num-draft-tokens"
_DEPTH = "--speculative-num-steps"
_FANOUT = "--speculative-eagle-topk"


@dataclass(frozen=True)
class DraftShape:
    width: int
    """The most nodes verified a request, the bonus token included."""
    depth: int
    """Slots drafted."""
    fanout: int
    """The most children that a node may have."""

    @property
    def is_tree(self) -> bool:
        return self.fanout > 1

    @property
    def block(self) -> int:
        return self.depth + 1

    def as_chain(self) -> "DraftShape":
        return DraftShape(self.block, self.depth, 1)

    def aligned(self, ranks: int) -> "DraftShape":
        """The widest that fits, so that padding to a multiple of `ranks` adds whole requests."""
        width = next(one for one in range(self.width, 0, -1) if splits_evenly(one, ranks))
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
    """Fill in what the flags leave open. `slots` and `topk` are the trained lattice's.

    `most_nodes` is the target's limit.
    """
    if fanout is None:
        fanout = topk
    if not 1 <= fanout <= topk:
        raise LiLiCorrError(
            f"{_FANOUT} is {fanout}, but the drafter has {topk} candidates a slot. "
            f"Use 1 for a chain, or up to {topk} for a tree."
        )
    if width is not None and width < 2:
        raise LiLiCorrError(f"{_WIDTH} is {width}, but it counts the root. Use 2 or more.")
    if most_nodes and max(width or 0, (depth or 0) + 1) > most_nodes:
        raise LiLiCorrError(
            f"This target's layers verify at most {most_nodes} tokens a request. "
            f"Lower {_WIDTH} or {_DEPTH}, or leave them out."
        )
    if depth is None:
        depth = min(slots, (width or most_nodes or slots + 1) - 1)
    if not 1 <= depth <= slots:
        raise LiLiCorrError(
            f"{_DEPTH} is {depth}, but the drafter was trained for {slots} slots. Use 1 to {slots}."
        )
    most = max_width(depth, fanout)
    if width is None:
        width = min(2 * (slots + 1), most, most_nodes or most)
    if not depth < width <= most:
        kind = f"a tree with {_FANOUT} {fanout}" if fanout > 1 else "a chain"
        nodes = f"{depth + 1} to {most}" if fanout > 1 else f"exactly {most}"
        raise LiLiCorrError(
            f"{_WIDTH} is {width}, but {kind} of {_DEPTH} {depth} has {nodes} nodes. "
            "Change one of these flags, or leave it out."
        )
    return DraftShape(width, depth, fanout)
