"""Tracks how far the decoding of one request has come."""

from dataclasses import dataclass, field

from sglang_lilicorr.diffusion.block import Block
from sglang_lilicorr.diffusion.guesses import GuessTracker


@dataclass
class Progress:
    """Holds a request's current block. It outlives a retraction, so no step is taken twice."""

    block: Block
    last_start: int
    """No block of the answer begins after this position."""
    stored: int = 0
    """The number of tokens whose KV is final. The rest before `block` still need a forward."""
    done: list[Block] = field(default_factory=list)
    """The finished blocks that have not been output yet."""
    trackers: list[GuessTracker] = field(default_factory=list)
    """Lookahead's trackers of this block whose predictions have been right so far."""
    is_new: bool = False
    """Whether the request has just been admitted, for the first time or after a retraction."""
