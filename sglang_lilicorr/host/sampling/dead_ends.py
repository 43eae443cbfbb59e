"""How the positions at which no token was left reach the scheduler, and what it then says."""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.utils import GenerationBatchResult
from torch import Tensor

from sglang_lilicorr.host.request_state import bad_request, request_state_of
from sglang_lilicorr.host.sampling.grammar_fields import GRAMMAR_FIELDS


def report(output: LogitsProcessorOutput, is_dead: Tensor | None) -> None:
    """`is_dead` [N, Q] is by token of each run. It reaches the host with the step's result."""
    output.lilicorr_dead_ends = None if is_dead is None else is_dead.to("cpu", non_blocking=True)


def first_by_row(result: GenerationBatchResult) -> dict[int, int]:
    """By batch row, the place in its run of the first token that was drawn at a dead end."""
    if (is_dead := getattr(result.logits_output, "lilicorr_dead_ends", None)) is None:
        return {}
    if result.copy_done is not None:
        result.copy_done.synchronize()
    return dict(reversed(torch.nonzero(is_dead).tolist()))


def failure_of(req: Req) -> FINISH_ABORT:
    if cause := request_state_of(req).processor_error:
        return bad_request(cause)
    params = req.sampling_params
    fields = (*GRAMMAR_FIELDS, "logit_bias", "min_new_tokens")
    names = [name for name in fields if getattr(params, name)]
    names += ["custom_logit_processor"] * bool(req.custom_logit_processor)
    names += ["max_thinking_tokens"] * ("thinking_budget" in (params.custom_params or ()))
    return bad_request(
        f"No token is left that satisfies {' and '.join(names) or 'the thinking rules'}. "
        "Loosen the request."
    )
