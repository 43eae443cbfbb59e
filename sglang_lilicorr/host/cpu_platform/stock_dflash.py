"""Lets SGLang's own DFLASH verify sampled requests on a CPU.

SGLang does that with a GPU kernel, and decodes greedily where the kernel is missing. Here the
target draws a token after each draft, and the drafts that equal those draws are accepted. Every
emitted token is then a draw from the target, however the drafts were chosen.
"""

import torch
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from torch import Tensor

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.filters import Filters, truncate

_IN_TORCH = "Stock DFLASH can verify a sampled request in torch."


@patch("speculative.dflash_utils._DFLASH_SAMPLING_VERIFY_AVAILABLE", remove_when=_IN_TORCH)
def _declare_sampling(_is_available: bool) -> bool:
    """Without its GPU kernel, stock DFLASH would take the argmax at any temperature."""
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
    """Stock DFLASH finds a sampled request's accepted drafts and bonus token with a GPU kernel."""
    width = candidates.shape[1]
    temperatures = sampling_info.temperatures.repeat_interleave(width, 0)
    filters = Filters(
        sampling_info.top_ks.repeat_interleave(width, 0),
        sampling_info.top_ps.repeat_interleave(width, 0),
        sampling_info.min_ps.repeat_interleave(width, 0),
    )
    probs = (next_token_logits.float() / temperatures).softmax(-1)
    truncate(probs, filters)
    drawn = _draw(probs).view_as(candidates)
    accept_lengths = (candidates[:, 1:] == drawn[:, :-1]).cumprod(1).sum(1)
    return accept_lengths.int(), drawn.gather(1, accept_lengths.unsqueeze(1))[:, 0]


def _draw(probs: Tensor) -> Tensor:
    """Draw with one random number a row. `torch.multinomial` would take one for each token."""
    sums = probs.cumsum(-1, dtype=torch.float64)
    points = torch.rand(len(sums), 1, dtype=torch.float64) * sums[:, -1:]
    return torch.searchsorted(sums, points, right=True).clamp(max=sums.shape[1] - 1)


@patch("speculative.dflash_worker_v2.DFlashWorkerV2._accept_block", remove_when=_IN_TORCH)
def _ignore_the_drafts_distribution(original: Original, worker: object, **kwargs: object) -> object:
    """Stock DFLASH would verify drafts that a head has sampled with a second GPU kernel."""
    vars(worker)["_selector_sample"] = None
    return original(worker, **kwargs)
