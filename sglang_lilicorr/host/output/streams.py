"""This patch shows a streamed request to SGLang's streamer once for each token of a run.

It rewinds the request to each earlier length in turn. SGLang then holds back stop strings,
detokenizes and counts just as it does in plain decoding. Only a request with a `stream_interval` is
treated so, and such a request is called *paced*.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest

import numpy as np
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import request_state_of


@patch(
    "managers.scheduler_components.output_streamer."
    "SchedulerOutputStreamer._stream_output_generation",
    remove_when="Every parser gives the same for any split of an answer.",
)
def _token_by_token(
    original: Original,
    streamer: SchedulerOutputStreamer,
    reqs: list[Req],
    return_logprob: bool,
    skip_req: Req | None = None,
    **kwargs: bool,
) -> None:
    """SGLang would send a whole run as one event, of which many parsers lose a part."""
    reqs = [req for req in reqs if not _is_paced(req) or _has_new_output(req)]
    paced = [req for req in reqs if _is_paced(req) and req is not skip_req]
    # Each round streams the next token of every request that has one. The last tokens follow below.
    for lengths in zip_longest(*map(_skipped_lengths, paced)):
        rewinds = [(req, length) for req, length in zip(paced, lengths, strict=True) if length]
        with ExitStack() as stack:
            earlier = [stack.enter_context(_rewound(req, length)) for req, length in rewinds]
            original(streamer, earlier, return_logprob)
    for req in reqs:
        if req.finished_len == 0 and req.return_logprob:
            # No token was asked for. Scoring still reads the next position's other logprobs.
            req.logprob.output_token_logprobs_val.clear()
            req.logprob.output_token_logprobs_idx.clear()
    original(streamer, reqs, return_logprob, skip_req, **kwargs)


def _is_paced(req: Req) -> bool:
    return bool(req.stream and req.sampling_params.stream_interval)


def _has_new_output(req: Req) -> bool:
    """A request that was retracted during its step has none, and would send an empty event."""
    return req.finished() or len(req.output_ids) != request_state_of(req).streamed_tokens


def _skipped_lengths(req: Req) -> range:
    """Return the lengths between the output's last streamed one and its present one.

    The present one is recorded as streamed.
    """
    req_state = request_state_of(req)
    before = req_state.streamed_tokens
    req_state.streamed_tokens = len(req.output_ids_through_stop)
    return range(before + 1, req_state.streamed_tokens)


@contextmanager
def _rewound(req: Req, length: int) -> Iterator[Req]:
    """For a moment, put the request back to when its output had `length` tokens."""
    later = req.output_ids[length:]
    present = req.finished_reason, req.finished_len, req.reasoning_tokens
    del req.output_ids[length:]
    req.finished_reason = req.finished_len = None
    # The reasoning tokens come first in the output.
    req.reasoning_tokens = min(req.reasoning_tokens, length)
    try:
        with _without_latest_rows(req, len(later)):
            yield req
    finally:
        req.output_ids.extend(later)
        req.finished_reason, req.finished_len, req.reasoning_tokens = present


@contextmanager
def _without_latest_rows(req: Req, count: int) -> Iterator[None]:
    """Hide the hidden states and sampling masks of the last `count` tokens.

    The streamer consumes the masks that it sends, so only the hidden ones are queued again.
    """
    states = req.hidden_states
    masks = []
    if req.return_hidden_states is True:
        req.hidden_states = states[: len(states) - count]
    if req.return_sampling_mask:
        has_support = req.sampling_logprobs_mode == "support"
        masks = [*zip(*req.sampling_mask_rows.take().to_lists(has_support), strict=True)]
    _queue_masks(req, masks[: len(masks) - count])
    try:
        yield
    finally:
        req.hidden_states = states
        _queue_masks(req, masks[len(masks) - count :])


def _queue_masks(req: Req, masks: list[tuple[list[int], list[float] | float]]) -> None:
    for tokens, logprobs in masks:
        req.sampling_mask_rows.append(np.array(tokens), np.atleast_1d(logprobs))
