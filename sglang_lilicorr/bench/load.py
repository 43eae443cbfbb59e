"""One timed batch of requests against one server."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sglang_lilicorr.http_client import HttpClient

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


def client_of(url: str) -> HttpClient:
    """A client of a server that has inherited our environment.

    SGLang 1.0 takes its admin key from this variable, and then wants the key for /flush_cache.
    """
    return HttpClient(url, os.getenv("SGLANG_ADMIN_API_KEY"))


def ask(url: str, prompt: list[int], limit: int, temperature: float, rule: str | None) -> Reply:
    """It streams the first token and then all others, since events would cost the server time."""
    sampling = {"temperature": temperature, "max_new_tokens": limit, "stream_interval": limit + 1}
    own = {"custom_params": {"dllm_algorithm": rule}} if rule else {}
    body = {"input_ids": prompt, "sampling_params": sampling | own}
    answer: list[int] = []
    times = [time.perf_counter()]
    for event in client_of(url).stream_generate(body):
        times.append(time.perf_counter())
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
    client_of(url).post("/flush_cache?timeout=600", {})


def before_repeating(answer: Sequence[int]) -> int:
    """The number of tokens before the answer starts to repeat itself."""
    seen = set()
    for start in range(len(answer) - REPEAT + 1):
        run = tuple(answer[start : start + REPEAT])
        if run in seen:
            return start
        seen.add(run)
    return len(answer)
