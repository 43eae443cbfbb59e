"""What stock DFLASH needs on the CPU platform under this version alone."""

from torch import Tensor

from sglang_lilicorr.host.patching import Original, patch


@patch("models.dflash._radix_topk", remove_when="It looks at the device, as 1.0.1 does.")
def _top_k_in_torch(_original: Original, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Stock takes a DFlash2 drafter's candidates from FlashInfer wherever that is installed."""
    values, tokens = scores.topk(k)
    return values, tokens
