"""This module hands a stream to its route in the same events as plain decoding would.

Many of SGLang's tool-call and reasoning parsers lose text when an event holds several tokens. In
the scheduler, `output.streams` therefore sends one event for each `stream_interval` tokens. Here,
those events are kept from being merged again.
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
    """This is one piece of a stream, as the tokenizer manager yields it to a route."""

    text: NotRequired[str | None]
    output_ids: list[int]
    meta_info: dict[str, object]


Events = AsyncGenerator[Event, None]


def choose_interval(
    manager: TokenizerManager, obj: GenerateReqInput, request: Request | None
) -> None:
    """Give a stream an explicit `stream_interval`, which turns on the splitting of its events.

    /generate gets none by default, and so keeps one event a step. It parses nothing, and repeats
    the whole answer in each event.
    """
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
        state.out_list = _EarlyEvents(state)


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
    """This is an event, with the lengths that its contents had when it arrived.

    An event shares its text and its lists with later ones, so they go on growing while it waits.
    """

    event: Event
    text_length: int
    num_tokens: int
    list_lengths: dict[str, int]

    @classmethod
    def of(cls, event: Event, state: ReqState) -> "_Arrival":
        list_lengths = {
            key: len(value) for key, value in event["meta_info"].items() if isinstance(value, list)
        }
        return cls(event, len(state.get_text()), len(event["output_ids"]), list_lengths)


class _EarlyEvents(list[Event]):
    """This is a request's `out_list` until its route begins to read.

    It records each arrival for `_Backlog`, and is still a list that SGLang's own reader can use.
    """

    def __init__(self, state: ReqState) -> None:
        self._state = weakref.proxy(state)  # The state holds this list, so that would be a cycle.
        self.arrivals = deque[_Arrival]()

    def append(self, event: Event) -> None:
        super().append(event)
        self.arrivals.append(_Arrival.of(event, self._state))


class _Backlog:
    """This queue takes the place of a request's `out_list` once its route reads.

    SGLang's reader gets `reader`, a copy of the request's state that holds one event at most.
    """

    def __init__(self, state: ReqState) -> None:
        self._state = state
        self._arrivals: deque[_Arrival] = state.out_list.arrivals
        # Only the real state may release the request's LoRA adapter.
        self.reader = dataclasses.replace(state, event=asyncio.Event(), lora_released=True)
        self.reader.out_list = []
        state.out_list = self
        self._offer()

    def append(self, event: Event) -> None:
        self._arrivals.append(_Arrival.of(event, self._state))
        self._offer()

    async def paced(self, events: Events) -> Events:
        """Yield the reader's events, and give it the next one whenever the route has taken one."""
        async with aclosing(events):
            async for event in events:
                yield event
                self._offer()

    def _offer(self) -> None:
        """If the reader has no event, give it the oldest, cut back to what it held on arrival."""
        if self.reader.out_list or not self._arrivals:
            return
        arrival = self._arrivals.popleft()
        event = arrival.event
        if event.get("text", "") is None:  # SGLang would fill it in with the latest text.
            event["text"] = self._state.get_text()[: arrival.text_length]
        event["output_ids"] = event["output_ids"][: arrival.num_tokens]
        info = event["meta_info"]
        for key, values in info.items():
            if isinstance(values, list):
                info[key] = values[: arrival.list_lengths[key]]
        self.reader.out_list = [event]
        self.reader.finished = info["finish_reason"] is not None
        self.reader.event.set()
