"""Tells the scheduler about dead ends, and words the error that ends such a request.

A dead end is a position at which a grammar, a bias or a logit processor has ruled out every token.
"""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.utils import GenerationBatchResult
from torch import Tensor

from sglang_lilicorr.host.request_state import bad_request, request_state_of
from sglang_lilicorr.host.sampling.grammar_fields import GRAMMAR_FIELDS


def report(output: LogitsProcessorOutput, is_dead: Tensor | None) -> None:
    """Send the dead ends to the host with the step's result, without waiting for the device.

    `is_dead` [N, Q] has a flag for each token that the step returns for a request.
    """
    output.lilicorr_dead_ends = None if is_dead is None else is_dead.to("cpu", non_blocking=True)


def first_by_row(result: GenerationBatchResult) -> dict[int, int]:
    """Map each batch row that has a dead end to the index of the first, among its new tokens."""
    if (is_dead := getattr(result.logits_output, "lilicorr_dead_ends", None)) is None:
        return {}
    if result.copy_done is not None:
        result.copy_done.synchronize()
    # In reverse, so that the first dead end of a row overwrites its later ones.
    return dict(reversed(torch.nonzero(is_dead).tolist()))


def failure_of(req: Req) -> FINISH_ABORT:
    """Return the error for a request at a dead end. It names the options that may be to blame."""
    if cause := request_state_of(req).processor_error:
        return bad_request(cause)
    params = req.sampling_params
    fields = (*GRAMMAR_FIELDS, "logit_bias", "min_new_tokens")
    names = [name for name in fields if getattr(params, name)]
    if req.custom_logit_processor:
        names.append("custom_logit_processor")
    if "thinking_budget" in (params.custom_params or ()):
        names.append("max_thinking_tokens")
    return bad_request(
        f"No token is left that satisfies {' and '.join(names) or 'the thinking rules'}. "
        "Loosen the request."
    )
