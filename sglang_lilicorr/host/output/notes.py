"""What we remember of a request between steps."""

from dataclasses import dataclass
from http import HTTPStatus

from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from torch import Tensor

from sglang_lilicorr.stop_patterns.search import Search


@dataclass
class Notes:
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


def notes_of(req: Req) -> Notes:
    if (notes := getattr(req, "lilicorr_notes", None)) is None:
        notes = req.lilicorr_notes = Notes()
    return notes


def note_failure(req: Req, cause: str) -> None:
    notes = notes_of(req)
    notes.cause = notes.cause or cause


def bad_request(message: str) -> FINISH_ABORT:
    return FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
