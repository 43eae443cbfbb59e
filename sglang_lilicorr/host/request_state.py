"""This module keeps what the scheduler must remember of a request between steps."""

from dataclasses import dataclass
from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from torch import Tensor

from sglang_lilicorr.stop_patterns.search import Search


@dataclass
class RequestState:
    """These are our fields of a request. They live on SGLang's `Req`, and so end with it."""

    streamed_tokens: int = 0
    """How many of the output tokens SGLang's streamer has been shown."""
    ends_grammar: bool = False
    """Whether the grammar ends the answer with the last token of the latest step."""
    grammar_error: FINISH_ABORT | None = None
    """The grammar's error after the latest step. It counts only if no stop comes before it."""
    processor_error: str | None = None
    """Why the request has no next token, if its logit processor has raised an error."""
    searches: list[Search] | None = None
    """The running search for each `stop_regex`. They are made at the first token."""
    secret_seed: int | None = None
    """The seed of the sampling noise, if the request has not given one."""
    last_hidden: Tensor | None = None
    """On a prefill server, the last hidden state that is to be sent to the decode server."""
    has_arrived: bool = False
    """On a decode server, whether the request has joined and the drafter has yet to adopt it."""


def request_state_of(req: Req) -> RequestState:
    state = getattr(req, "lilicorr_state", None)
    if state is None:
        state = req.lilicorr_state = RequestState()
    return state


def record_processor_error(req: Req, message: str) -> None:
    """Remember the first error that a request's logit processor raises."""
    state = request_state_of(req)
    state.processor_error = state.processor_error or message


def bad_request(message: str) -> FINISH_ABORT:
    """Make a reason for ending a request that reaches the client as HTTP 400."""
    return FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
