"""A stream reaches its route in the events of plain decoding.

Many of SGLang's tool-call and reasoning parsers lose text when an event holds several tokens. So a
request with a `stream_interval` gets the events that `output.streams` cuts for it, none merged.
"""

import asyncio
import dataclasses
import weakref
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple, NotRequired, TypedDict

from fastapi import Request
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager
from sglang.srt.runtime_context import get_serving

from sglang_lilicorr.host.patching import Original, patch


class Event(TypedDict):
    text: NotRequired[str | None]
    output_ids: list[int]
    meta_info: dict[str, object]


Events = AsyncGenerator[Event, None]


def choose_interval(
    manager: TokenizerManager, obj: GenerateReqInput, request: Request | None
) -> None:
    """/generate parses nothing and repeats the answer in each event, so it keeps one a step."""
    if not obj.stream:
        return
    is_native = isinstance(request, Request) and request.scope["path"].endswith("/generate")
    interval = (manager.preferred_sampling_params or {}).get("stream_interval")
    if not is_native:
        interval = interval or get_serving().stream_interval

    def with_interval(params: dict[str, object]) -> dict[str, object]:
        return params | {"stream_interval": params.get("stream_interval") or interval}

    given = obj.sampling_params or {}
    obj.sampling_params = (
        list(map(with_interval, given)) if isinstance(given, list) else with_interval(given)
    )


def keep_early_events(state: ReqState) -> None:
    """Make a stream's new state remember the events that arrive before the route reads."""
    if getattr(state.obj, "stream", False):
        state.out_list = _Early(state)


@patch(
    "managers.tokenizer_manager.TokenizerManager._stream_one_response",
    remove_when="Every parser gives the same for any split of an answer.",
)
def _without_merging(
    original: Original,
    manager: TokenizerManager,
    obj: GenerateReqInput,
    state: ReqState,
    request: Request | None = None,
) -> Events:
    """SGLang gives a route only the latest of the events that have arrived since it last read."""
    if not (getattr(obj, "stream", False) and obj.sampling_params.get("stream_interval")):
        return original(manager, obj, state, request)
    backlog = _Backlog(state)
    return backlog.paced(original(manager, obj, backlog.reader, request))


class _Arrival(NamedTuple):
    """An event shares its text and lists with later ones. These were their lengths."""

    event: Event
    text: int
    tokens: int
    lists: dict[str, int]

    @classmethod
    def of(cls, event: Event, state: ReqState) -> "_Arrival":
        lists = {key: len(one) for key, one in event["meta_info"].items() if isinstance(one, list)}
        return cls(event, len(state.get_text()), len(event["output_ids"]), lists)


class _Early(list[Event]):
    """A request's first `out_list`, which SGLang's own reader can use as well."""

    def __init__(self, state: ReqState) -> None:
        self._state, self.arrivals = weakref.proxy(state), deque[_Arrival]()

    def append(self, event: Event) -> None:
        super().append(event)
        self.arrivals.append(_Arrival.of(event, self._state))


class _Backlog:
    """Takes the place of a request's `out_list`. The route reads a state with one event at most."""

    def __init__(self, state: ReqState) -> None:
        self._state = state
        self._arrivals: deque[_Arrival] = state.out_list.arrivals
        self.reader = dataclasses.replace(state, event=asyncio.Event(), lora_released=True)
        self.reader.out_list, state.out_list = [], self
        self._offer()

    def append(self, event: Event) -> None:
        self._arrivals.append(_Arrival.of(event, self._state))
        self._offer()

    async def paced(self, events: Events) -> Events:
        async with aclosing(events):
            async for event in events:
                yield event
                self._offer()

    def _offer(self) -> None:
        if self.reader.out_list or not self._arrivals:
            return
        event, text, tokens, lists = self._arrivals.popleft()
        if event.get("text", "") is None:
            event["text"] = self._state.get_text()[:text]
        event["output_ids"], info = event["output_ids"][:tokens], event["meta_info"]
        for key, values in info.items():
            if isinstance(values, list):
                info[key] = values[: lists[key]]
        self.reader.out_list = [event]
        self.reader.finished = info["finish_reason"] is not None
        self.reader.event.set()
