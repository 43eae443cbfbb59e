"""How far a request has come."""

from dataclasses import dataclass, field

from sglang_lilicorr.diffusion.block import Block
from sglang_lilicorr.diffusion.guesses import GuessTracker


@dataclass
class Progress:
    """It outlives a retraction, so no step is taken twice."""

    block: Block
    last_start: int
    """No block of its answer begins after this position."""
    stored: int = 0
    """The tokens whose KV is final. Those from here to the block are known, but still to be run."""
    done: list[Block] = field(default_factory=list)
    """Finished blocks that are not yet output."""
    hunches: list[GuessTracker] = field(default_factory=list)
    """Those that have been right so far."""
    is_new: bool = False
    """It has just been admitted, or admitted again."""
