"""Holds all the settings that the diffusion steps of a scheduler process depend on."""

from dataclasses import dataclass

CAUSAL_FAMILY = "NemotronLabsDiffusionModel"
"""This model reads its known text causally. A block starts right after that text, and its first
token is predicted from the last known one."""
FAMILIES = {
    "SDARForCausalLM": {"block_size": 4, "mask_id": 151669},
    "SDARMoeForCausalLM": {"block_size": 4, "mask_id": 151669},
    "LLaDA2MoeModelLM": {"block_size": 32, "mask_id": 156895},
    CAUSAL_FAMILY: {"block_size": 32, "mask_id": 100},
}
"""The supported architectures. Their values are stock SGLang's, used if nothing else gives any."""


@dataclass(frozen=True)
class DiffusionConfig:
    """Describes the model's blocks, and how the server arranges them into forwards."""

    block_size: int
    mask_id: int
    rows: int
    """The most blocks that one forward can take."""
    is_fused: bool
    """Whether the attention backend lets a row read KV that another row of its forward writes."""
    first_done_first_out: bool
    """Whether a request moves on when its own block is done, instead of waiting for the batch."""
    lookahead: int | None = 0
    """The number of guesses for each block. If it is None, the server chooses by its load."""
    is_causal: bool = False
    """Whether the model is of `CAUSAL_FAMILY`."""
