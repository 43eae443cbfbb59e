"""A request's `cache_salt` and its opt-out from recording reach the scheduler on every route.

Most routes drop the fields that they do not know, so both are read from the HTTP body.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress

from fastapi import Request
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.runtime_context import get_serving, get_spec
from starlette.requests import ClientDisconnect

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.recording.consent import (
    KEY,
    SESSIONS_KEY,
    PrivateSessions,
    declines,
    opts_out,
    session_key,
)
from sglang_lilicorr.speculative.envs import read_recording

Body = Mapping[str, object]

_private_sessions = PrivateSessions()


@patch(
    "managers.tokenizer_manager.TokenizerManager.generate_request",
    remove_when="Every route passes on `custom_params`, `store` and `cache_salt`.",
)
async def _keep_private(
    original: Original,
    manager: TokenizerManager,
    obj: GenerateReqInput,
    request: Request | None = None,
) -> AsyncIterator[object]:
    """Most routes drop a request's opt-out or its salt, and none carries one through a session."""
    if isinstance(obj, GenerateReqInput):
        body = await _body_of(request)
        if obj.cache_salt is None and isinstance(salt := body.get("cache_salt"), str):
            obj.cache_salt = salt
        if get_spec().speculative_algorithm and read_recording(writers=1):
            _pass_on_consent(obj, body, manager.preferred_sampling_params or {})
    async with aclosing(original(manager, obj, request)) as events:
        async for event in events:
            yield event


async def _body_of(request: Request | None) -> Body:
    """The route has parsed it already. An Engine's call, a form and a health check have none."""
    if isinstance(request, Request) and request.method != "GET":
        with suppress(ValueError, RuntimeError, ClientDisconnect):
            if isinstance(body := await request.json(), dict):
                return body
    return {}


def _pass_on_consent(obj: GenerateReqInput, body: Body, preferred: Body) -> None:
    """Put the decision where the recorder reads it: in each prompt's `custom_params`."""
    given = obj.sampling_params
    if not (additions := _consent_of(obj, body)):
        return
    if isinstance(given, list):
        obj.sampling_params = [_with_custom(params, additions, preferred) for params in given]
    else:
        obj.sampling_params = _with_custom(given or {}, additions, preferred)


def _consent_of(obj: GenerateReqInput, body: Body) -> dict[str, object]:
    """What to add to `custom_params`. An opt-out is also remembered for the request's sessions."""
    continued = _sessions_of(obj, body)
    # A stored answer of /v1/responses can be continued under its request's id.
    is_stored = "input" in body and not declines(body.get("store"))
    sessions = [*continued, session_key(obj.rid)] if is_stored else continued
    if isinstance(obj.sampling_params, list) and not sessions:
        # The prompts of a batch each decide for themselves.
        declined = opts_out({name: body[name] for name in body if name != "sampling_params"})
    else:
        declined = opts_out(body) or opts_out(obj.sampling_params)

    was_private = [session in _private_sessions for session in continued]
    if declined or any(was_private):
        for session in sessions:
            _private_sessions.add(session)
        return {KEY: False} if all(was_private) else {KEY: False, SESSIONS_KEY: continued}
    if continued and get_serving().tokenizer_worker_num > 1:
        return {KEY: False}  # Another tokenizer process may have seen the session opt out.

    additions: dict[str, object] = {SESSIONS_KEY: sessions} if sessions else {}
    if isinstance(custom := body.get("custom_params"), dict) and custom.get(KEY) is True:
        additions[KEY] = True
    return additions


def _sessions_of(obj: GenerateReqInput, body: Body) -> list[str]:
    """The keys of the sessions and of the stored response that the request continues."""
    opened = obj.session_params.get("id") if isinstance(obj.session_params, dict) else None
    named = (body.get(name) for name in ("session_id", "previous_response_id"))
    names = opened, obj.session_id, obj.conversation_id, *named
    return sorted({session_key(name) for name in names if name})


def _with_custom(params: object, additions: dict[str, object], preferred: Body) -> object:
    """Sampling parameters with more `custom_params`. Malformed ones stay, and are refused later."""
    if not isinstance(params, dict):
        return params
    custom = params.get("custom_params", preferred.get("custom_params")) or {}
    if not isinstance(custom, dict):
        return params
    own_choice = {} if custom.get(KEY, True) is True else {KEY: custom[KEY]}
    return params | {"custom_params": custom | additions | own_choice}
