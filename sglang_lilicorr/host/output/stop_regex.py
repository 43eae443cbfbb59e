"""A request's `stop_regex` is searched in linear time, so that it holds up no other request."""

from sglang.srt.managers.schedule_batch import Req

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.host.request_state import bad_request, request_state_of
from sglang_lilicorr.stop_patterns.search import Search
from sglang_lilicorr.stop_patterns.translate import translate_all


@patch(
    "managers.schedule_batch.Req._check_str_based_finish",
    remove_when="SGLang searches for a stop_regex in linear time.",
)
def _search_in_linear_time(original: Original, req: Req, *args: int) -> bool:
    """SGLang searches with Python's `re`, which can backtrack without end.

    One request's pattern could then hold up the whole server.
    """
    # Both of our algorithms call this after each single token, which the searches rely on.
    params = req.sampling_params
    patterns = params.stop_regex_strs
    if not patterns:
        return original(req, *args)
    params.stop_regex_strs = []
    try:
        if original(req, *args):  # A stop string takes precedence over a pattern.
            return True
    finally:
        params.stop_regex_strs = patterns

    req_state = request_state_of(req)
    try:
        req_state.searches = req_state.searches or [*map(Search, translate_all(patterns))]
    except LiLiCorrError as error:
        # The frontend checks a request's patterns, but not those of --preferred-sampling-params.
        req.finished_reason = bad_request(str(error))
        return True
    text = req.tail_str()
    for pattern, search in zip(patterns, req_state.searches, strict=True):
        if search.finds(text):
            req.finished_reason = names.FINISHED_MATCHED_REGEX(matched=pattern)
            req.finished_len = len(req.output_ids)
            return True
    return False
