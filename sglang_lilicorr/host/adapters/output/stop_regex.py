"""A `stop_regex` that backtracks without end would hold the scheduler until its watchdog fires."""

import signal

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.host.adapters.output.notes import bad_request, notes_of
from sglang_lilicorr.host.patching import Original, patch

_CPU_SECONDS = 2


def _give_up(*_: object) -> None:
    raise TimeoutError


@patch(
    "managers.schedule_batch.Req._check_str_based_finish",
    remove_when="SGLang limits the time of a search.",
)
def _search_briefly(original: Original, req: Req, *args: int) -> bool:
    """SGLang searches with Python's `re`, for as long as that takes."""
    if not req.sampling_params.stop_regex_strs:
        return original(req, *args)
    notes = notes_of(req)
    if not notes.has_slow_regex:
        signal.signal(signal.SIGVTALRM, _give_up)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
            return original(req, *args)
        except TimeoutError:
            notes.has_slow_regex = True
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    req.finished_reason = bad_request(
        f"stop_regex took over {_CPU_SECONDS} seconds on one token. Give it fewer ways to match."
    )
    return True
