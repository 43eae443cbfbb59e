"""All that a scheduler process's diffusion steps depend on."""

from dataclasses import dataclass

CAUSAL_FAMILY = "NemotronLabsDiffusionModel"
"""It reads known text causally. A block starts where that ends, with a token that it predicts."""
FAMILIES = {
    "SDARForCausalLM": {"block_size": 4, "mask_id": 151669},
    "SDARMoeForCausalLM": {"block_size": 4, "mask_id": 151669},
    "LLaDA2MoeModelLM": {"block_size": 32, "mask_id": 156895},
    CAUSAL_FAMILY: {"block_size": 32, "mask_id": 100},
}
"""With the values that stock SGLang fixes for each. They are our last resort."""


@dataclass(frozen=True)
class DiffusionConfig:
    block_size: int
    mask_id: int
    rows: int
    """The most in one forward."""
    is_fused: bool
    """The attention backend lets a row read the KV of another row of its forward."""
    first_done_first_out: bool
    lookahead: int | None = 0
    """Guesses for each block. None leaves that to the load."""
    is_causal: bool = False
    """The model is of the causal family."""
