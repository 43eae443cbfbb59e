"""Positions at which no token is left, because a grammar or a processor has ruled out the last.

A sampler cannot draw from such a row. Off the accepted path it means nothing, and on it, it ends
that one request. `frontend.checks` refuses all other ways to rule out every token.
"""

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.utils import GenerationBatchResult
from torch import Tensor

from sglang_lilicorr.host.v0_5.output.notes import bad_request, notes_of

_FORCED = 1e30
"""Stands for a logit of infinity, which a softmax cannot take."""
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


def clear(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Make each row of `logits` [N, Q, V] fit to draw from. Return [N, Q]: those that were not."""
    peaks = logits.clamp_(max=_FORCED).amax(-1)
    is_dead = ~(peaks / temperatures).isfinite()
    logits.masked_fill_(is_dead.unsqueeze(-1), 0.0)
    return is_dead


def report(output: LogitsProcessorOutput, is_dead: Tensor | None) -> None:
    """`is_dead` [N, Q] is by token of each run. It reaches the host with the step's result."""
    output.lilicorr_dead_ends = None if is_dead is None else is_dead.to("cpu", non_blocking=True)


def first_of(result: GenerationBatchResult) -> dict[int, int]:
    """By batch row, the place in its run of the first token that was drawn at a dead end."""
    if (is_dead := getattr(result.logits_output, "lilicorr_dead_ends", None)) is None:
        return {}
    if result.copy_done is not None:
        result.copy_done.synchronize()
    return dict(reversed(torch.nonzero(is_dead).tolist()))


def failure_of(req: Req) -> FINISH_ABORT:
    if cause := notes_of(req).cause:
        return bad_request(cause)
    params = req.sampling_params
    names = [name for name in (*_GRAMMARS, "logit_bias", "min_new_tokens") if getattr(params, name)]
    names += ["custom_logit_processor"] * bool(req.custom_logit_processor)
    names += ["max_thinking_tokens"] * ("thinking_budget" in (params.custom_params or ()))
    return bad_request(
        f"No token is left that satisfies {' and '.join(names) or 'the thinking rules'}. "
        "Loosen the request."
    )
