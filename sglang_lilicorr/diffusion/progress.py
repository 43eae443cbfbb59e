"""How far a request has come."""

from dataclasses import dataclass

from sglang_lilicorr.diffusion.block import Block


@dataclass
class Progress:
    """It outlives a retraction, so no step is taken twice."""

    block: Block
    stored: int = 0
    """The tokens whose KV is final. Those from here to the block are known, but still to be run."""
