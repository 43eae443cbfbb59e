"""One timed batch of requests against one server."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import requests

from sglang_lilicorr.cli.server import local_session
from sglang_lilicorr.errors import LiLiCorrError

REPEAT = 16
"""An answer repeats itself where it writes so many tokens in a row for a second time."""


class Turn(NamedTuple):
    answers: list[list[int]]
    steps: int
    """Decode steps, summed over the requests. An answer's first token comes from the prefill."""
    seconds: float


def call(url: str, body: dict[str, Any] | None = None) -> requests.Response:
    try:
        response = local_session().request("GET" if body is None else "POST", url, json=body)
    except requests.RequestException as error:
        raise LiLiCorrError(f"The server stopped answering: {error}") from None
    if not response.ok:
        raise LiLiCorrError(f"The server refused: {response.text}")
    return response


def take_turn(
    url: str,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    concurrency: int,
    temperature: float,
) -> Turn:
    """From an empty prefix cache, keep `concurrency` requests in flight until all are answered."""

    def answer(prompt: list[int], limit: int) -> dict[str, Any]:
        sampling = {"temperature": temperature, "max_new_tokens": limit}
        return call(f"{url}/generate", {"input_ids": prompt, "sampling_params": sampling}).json()

    wait_until_idle(url)
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(answer, prompts, limits))
    seconds = time.perf_counter() - started
    wait_until_idle(url)  # Under overlap scheduling a step outlasts the last answer.
    answers = [reply["output_ids"] for reply in replies]
    steps = sum(
        reply["meta_info"].get("spec_verify_ct", len(reply["output_ids"]) - 1) for reply in replies
    )
    return Turn(answers, steps, seconds)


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
