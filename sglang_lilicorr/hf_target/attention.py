"""Gives transformers an attention function that is SDPA, with our kernel for decoding."""

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sglang_lilicorr.kernels.decode_attention import decode_attention

_NAME = "lilicorr"


def use_decode_kernel(model: PreTrainedModel) -> None:
    """Switch a model that uses SDPA, and lets its attention be replaced, to our function."""
    # A model with sparse attention applies its indexer's mask only under the names that it knows.
    is_sparse = any(key.startswith("index_") for key in model.config.get_text_config().to_dict())
    uses_sdpa = model.config._attn_implementation == "sdpa"
    if uses_sdpa and model.is_backend_compatible() and not is_sparse:
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def _attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """`queries` are [N, heads, new tokens, D], and the result is [N, new tokens, heads, D]."""
    rows, _, new_tokens, size = queries.shape
    mask = attention_mask
    is_plain_mask = mask is None or (mask.dtype == torch.bool and mask.shape[1] == 1)
    if new_tokens > 1 or not is_plain_mask or options.get("position_bias") is not None:
        return sdpa_attention_forward(
            module, queries, keys, values, mask, scaling=scaling, **options
        )
    seen = keys.new_ones((), dtype=torch.bool) if mask is None else mask[:, 0, 0]
    seen = seen.expand(rows, keys.shape[2])
    mixed = decode_attention(queries[:, :, 0], keys, values, seen, scaling or size**-0.5)
    return mixed.unsqueeze(1), None
