"""All that a scheduler process's diffusion steps depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DiffusionConfig:
    block_size: int
    mask_id: int
    rows: int
    """The most in one forward."""
    is_fused: bool
    """The attention backend lets a row read the KV of another row of its forward."""
    first_done_first_out: bool
