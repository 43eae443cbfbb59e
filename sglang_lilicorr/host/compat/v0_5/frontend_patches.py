"""Only this version needs this patch of the tokenizer manager."""

import copy

from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from sglang_lilicorr.host.patching import Original, patch

_ANSWER_STRIDE = 0x9E3779B97F4A7C15
"""The step between the seeds of a request's answers. SGLang 1.0 has the same, so texts agree."""


@patch(
    "managers.tokenizer_manager.TokenizerManager._send_one_request",
    remove_when="SGLang gives each of a request's answers a seed of its own.",
)
async def _seed_each_answer(
    original: Original, manager: TokenizerManager, req: TokenizedGenerateReqInput
) -> None:
    """With one seed, the `n` answers to a request would be `n` copies.

    They share one `SamplingParams` and are sent in order, so each leaves the next one's seed there.
    """
    shared = req.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        req.sampling_params = copy.copy(shared)
        # The sum wraps around as a signed 64-bit integer.
        shared.sampling_seed = (shared.sampling_seed + _ANSWER_STRIDE + 2**63) % 2**64 - 2**63
    await original(manager, req)
