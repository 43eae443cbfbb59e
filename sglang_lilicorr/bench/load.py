"""Sends one batch of requests to one server, and times it."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_lilicorr.http_client import HttpClient

REPEAT = 16
"""An answer counts as looping where it writes this many tokens in a row for a second time."""


class Reply(NamedTuple):
    """One request's answer and its timing."""

    answer: list[int]
    steps: int
    """The number of decode steps. An answer's first token comes from the prefill instead."""
    first_seconds: float
    """The time from sending the request to its first token."""
    later_seconds: float
    """The time from the first token to the last."""


class Turn(NamedTuple):
    """The replies to one batch of prompts, and the wall time of the whole batch."""

    replies: list[Reply]
    seconds: float

    @property
    def answers(self) -> list[list[int]]:
        return [reply.answer for reply in self.replies]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))


def client_of(url: str) -> HttpClient:
    """A client of a server that has inherited our environment.

    SGLang 1.0 takes its admin key from this variable, and then wants the key for /flush_cache.
    """
    return HttpClient(url, os.getenv("SGLANG_ADMIN_API_KEY"))


def take_turn(
    url: str,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    concurrency: int,
    temperature: float,
    arrivals: Sequence[float] | None = None,
    rule: str | None = None,
) -> Turn:
    """From an empty prefix cache, keep `concurrency` requests in flight until all are answered.

    `limits` holds each prompt's max_new_tokens. No prompt is sent before its time in `arrivals`,
    in seconds from the start. `rule` is the unmasking rule to ask a diffusion model for.
    """
    client = client_of(url)

    def send_when_due(prompt: list[int], limit: int, arrival: float) -> Reply:
        time.sleep(max(0, started + arrival - time.perf_counter()))
        return _time_request(client, prompt, limit, temperature, rule)

    _flush_when_idle(client)
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(send_when_due, prompts, limits, arrivals or [0] * len(prompts)))
    seconds = time.perf_counter() - started
    # With overlap scheduling, a step still runs after the last answer. It would slow the next turn.
    _flush_when_idle(client)
    return Turn(replies, seconds)


def before_repeating(answer: Sequence[int]) -> int:
    """The number of tokens before the answer starts to repeat itself."""
    seen = set()
    for start in range(len(answer) - REPEAT + 1):
        window = tuple(answer[start : start + REPEAT])
        if window in seen:
            return start
        seen.add(window)
    return len(answer)


def _time_request(
    client: HttpClient, prompt: list[int], limit: int, temperature: float, rule: str | None
) -> Reply:
    sampling: dict[str, object] = {
        "temperature": temperature,
        "max_new_tokens": limit,
        # Each event costs the server time, so it sends only the first token and then all others.
        "stream_interval": limit + 1,
    }
    if rule:
        sampling["custom_params"] = {"dllm_algorithm": rule}

    answer: list[int] = []
    event_times = []
    sent = time.perf_counter()
    for event in client.stream_generate({"input_ids": prompt, "sampling_params": sampling}):
        event_times.append(time.perf_counter())
        meta_info = event["meta_info"]
        tokens = event["output_ids"]
        # Depending on the server's flags, an event holds all tokens so far or only the new ones.
        answer[meta_info["completion_tokens"] - len(tokens) :] = tokens
    return Reply(
        answer,
        steps=meta_info.get("spec_verify_ct", len(answer) - 1),
        first_seconds=event_times[0] - sent,
        later_seconds=event_times[-1] - event_times[0],
    )


def _flush_when_idle(client: HttpClient) -> None:
    """Wait until the server has no work left, and empty its prefix cache."""
    client.post("/flush_cache?timeout=600", {})
