"""Every request enters the scheduler here. One that is refused, or that fails, joins no batch."""

import logging
from http import HTTPStatus

from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import bad_request
from sglang_lilicorr.host.scheduler import requests

logger = logging.getLogger(__name__)


@patch(
    "managers.scheduler.Scheduler.handle_generate_request",
    remove_when="A request that is refused or fails never joins a batch.",
)
def _admit(
    original: Original,
    scheduler: Scheduler,
    req: TokenizedGenerateReqInput,
    **kwargs: object,
) -> None:
    """SGLang would still prefill a refused request, with the options that it was refused for."""
    if scheduler.dllm_config:
        why_refused = scheduler.tp_worker.dllm_algorithm.why_refused_early
    else:
        why_refused = requests.why_refused
    try:
        if (reason := why_refused(scheduler, req)) is None:
            _drop_impossible_stops(req.sampling_params, scheduler.model_config.vocab_size)
            original(scheduler, req, **kwargs)
            return
        failure = bad_request(reason)
    except Exception as error:
        logger.exception("Request %s failed on its way into the queue.", req.rid)
        message = f"The scheduler could not take this request: {error!r}."
        failure = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError")
    # SGLang needs a `Req` only to route the answer to the right HTTP worker.
    unqueued = Req(req.rid, "", [0], SamplingParams(), http_worker_ipc=req.http_worker_ipc)
    scheduler.send_abort_output(AbortReq(rid=req.rid, finished_reason=failure.to_json()), unqueued)


def _drop_impossible_stops(params: SamplingParams, vocab_size: int) -> None:
    """Drop stop tokens outside the vocabulary.

    They never match, but SGLang indexes logits with them if a request in the batch has
    `min_new_tokens`.
    """
    stops = {token for token in params.stop_token_ids or () if 0 <= token < vocab_size}
    params.stop_token_ids = stops or None
