"""How far a request has come."""

from dataclasses import dataclass
from typing import Any

from sglang_lilicorr.diffusion.block import Block, Choices


@dataclass
class Progress:
    """Kept in `req.dllm_algo_state`. It outlives a retraction, so no step is taken twice."""

    block: Block
    stored: int = 0
    """The tokens whose KV is final. Those from here to the block are known, but still to be run."""


def progress_of(req: Any) -> Progress:
    return req.dllm_algo_state


def next_block(req: Any, choices: Choices) -> Block:
    config = req.dllm_config
    known = req.origin_input_ids + req.output_ids
    return Block.after(known, config.block_size, config.mask_id, choices)
