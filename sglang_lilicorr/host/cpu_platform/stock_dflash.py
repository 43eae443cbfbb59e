"""Stock DFLASH on a CPU. Its verify samples with a GPU's kernel, and else turns greedy.

Here the target draws a token after each draft, and the drafts that equal those draws are accepted.
Every emitted token is then a draw from the target, however the drafts were chosen.
"""

import torch
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.filters import Filters, truncate

_IN_TORCH = "Stock DFLASH can verify a sampled request in torch."


@patch("speculative.dflash_utils._DFLASH_SAMPLING_VERIFY_AVAILABLE", remove_when=_IN_TORCH)
def _declare_sampling(_is_available: bool) -> bool:
    """Stock DFLASH would take the argmax at any temperature."""
    return True


@patch(
    "speculative.dflash_utils.compute_dflash_sampling_correct_drafts_and_bonus",
    remove_when=_IN_TORCH,
)
def _verify_by_drawing(
    _original: Original,
    *,
    candidates: Tensor,
    next_token_logits: Tensor,
    sampling_info: SamplingBatchInfo,
    **_hints: object,
) -> tuple[Tensor, Tensor]:
    """SGLang's version needs a GPU. It returns each request's accepted drafts and bonus token."""
    info = sampling_info
    settings = info.temperatures, info.top_ks, info.top_ps, info.min_ps
    temperatures, *filters = (each.repeat_interleave(candidates.shape[1], 0) for each in settings)
    probs = (next_token_logits.float() / temperatures).softmax(-1)
    truncate(probs, Filters(*filters))
    # A running sum finds a draw with one random number. `multinomial` takes one for each token.
    sums = probs.cumsum(-1, dtype=torch.float64)
    points = torch.rand(len(sums), 1, dtype=torch.float64) * sums[:, -1:]
    drawn = torch.searchsorted(sums, points, right=True).clamp(max=sums.shape[1] - 1)
    drawn = drawn.view_as(candidates)
    accepted = (candidates[:, 1:] == drawn[:, :-1]).cumprod(1).sum(1)
    return accepted.int(), drawn.gather(1, accepted.unsqueeze(1))[:, 0]


@patch("speculative.dflash_worker_v2.DFlashWorkerV2._accept_block", remove_when=_IN_TORCH)
def _ignore_the_drafts_distribution(original: Original, worker: object, **kwargs: object) -> object:
    """For drafts that a head has sampled, SGLang would call another of a GPU's kernels."""
    vars(worker)["_selector_sample"] = None
    return original(worker, **kwargs)
