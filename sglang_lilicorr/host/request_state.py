"""What we remember of a request between steps."""

from dataclasses import dataclass
from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from torch import Tensor

from sglang_lilicorr.stop_patterns.search import Search


@dataclass
class RequestState:
    offered: int = 0
    """The output tokens that the streamer has seen."""
    ends_grammar: bool = False
    """With the latest run's last token, its grammar ends the answer."""
    failure: FINISH_ABORT | None = None
    """The grammar's error after the latest run. It counts only if no stop comes before it."""
    cause: str | None = None
    """Why the request has no next token, if its logit processor has raised an error."""
    searches: list[Search] | None = None
    """One for each `stop_regex`, from the first token on."""
    secret_seed: int | None = None
    last_hidden: Tensor | None = None
    """On a prefill server, for the decode server."""
    has_arrived: bool = False
    """On a decode server, the drafter has yet to learn of it."""


def request_state_of(req: Req) -> RequestState:
    if (req_state := getattr(req, "lilicorr_state", None)) is None:
        req_state = req.lilicorr_state = RequestState()
    return req_state


def record_processor_error(req: Req, cause: str) -> None:
    req_state = request_state_of(req)
    req_state.cause = req_state.cause or cause


def bad_request(message: str) -> FINISH_ABORT:
    return FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
