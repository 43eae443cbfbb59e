"""One timed batch of requests against one server."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import requests

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.local_server import local_session

REPEAT = 16
"""An answer repeats itself where it writes so many tokens in a row for a second time."""


class Reply(NamedTuple):
    answer: list[int]
    steps: int
    """Decode steps. An answer's first token comes from the prefill."""
    first_seconds: float
    """Until the first token."""
    later_seconds: float


class Turn(NamedTuple):
    replies: list[Reply]
    seconds: float

    @property
    def answers(self) -> list[list[int]]:
        return [reply.answer for reply in self.replies]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))


@contextmanager
def _opened(url: str, body: dict[str, Any] | None) -> Iterator[requests.Response]:
    key = os.getenv("SGLANG_ADMIN_API_KEY")  # SGLang 1.0 reads it, and then guards its cache.
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        send = local_session().get if body is None else local_session().post
        with send(url, json=body, headers=headers, stream=True) as response:
            if not response.ok:
                raise LiLiCorrError(f"The server refused: {response.text}")
            yield response
    except requests.RequestException as error:
        raise LiLiCorrError(f"The server stopped answering: {error}") from None


def call(url: str, body: dict[str, Any] | None = None) -> bytes:
    with _opened(url, body) as response:
        return response.content


def ask(url: str, prompt: list[int], limit: int, temperature: float, rule: str | None) -> Reply:
    """It streams the first token and then all others, since events would cost the server time."""
    sampling = {"temperature": temperature, "max_new_tokens": limit, "stream_interval": limit + 1}
    own = {"custom_params": {"dllm_algorithm": rule}} if rule else {}
    body = {"input_ids": prompt, "sampling_params": sampling | own, "stream": True}
    answer: list[int] = []
    times = [time.perf_counter()]
    with _opened(f"{url}/generate", body) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise LiLiCorrError(f"The server refused: {event['error']}")
                info, new = event["meta_info"], event["output_ids"]
                answer[info["completion_tokens"] - len(new) :] = new
    steps = info.get("spec_verify_ct", len(answer) - 1)
    return Reply(answer, steps, times[1] - times[0], times[-1] - times[1])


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

    None is sent before its time in `arrivals`, in seconds. `rule` is for a diffusion model.
    """

    def answer(prompt: list[int], limit: int, arrival: float) -> Reply:
        time.sleep(max(0, started + arrival - time.perf_counter()))
        return ask(url, prompt, limit, temperature, rule)

    wait_until_idle(url)
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(answer, prompts, limits, arrivals or [0] * len(prompts)))
    seconds = time.perf_counter() - started
    wait_until_idle(url)  # Under overlap scheduling a step outlasts the last answer.
    return Turn(replies, seconds)


def wait_until_idle(url: str) -> None:
    call(f"{url}/flush_cache?timeout=600", {})


def before_repeating(answer: Sequence[int]) -> int:
    """The number of tokens before the answer starts to repeat itself."""
    seen = set()
    for start in range(len(answer) - REPEAT + 1):
        run = tuple(answer[start : start + REPEAT])
        if run in seen:
            return start
        seen.add(run)
    return len(answer)
