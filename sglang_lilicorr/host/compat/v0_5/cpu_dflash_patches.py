"""Only this version needs this patch, to run stock DFLASH on the CPU platform."""

from torch import Tensor

from sglang_lilicorr.host.patching import Original, patch


@patch("models.dflash._radix_topk", remove_when="SGLang looks at the device, as 1.0.1 does.")
def _top_k_in_torch(_original: Original, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Stock takes a DFlash2 drafter's candidates from FlashInfer wherever that is installed."""
    values, tokens = scores.topk(k)
    return values, tokens
