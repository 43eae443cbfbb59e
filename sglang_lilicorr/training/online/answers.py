"""The data stage of `train --server`: the server answers prompts until a budget is spent."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.data import Conversation, chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import Refused
from sglang_lilicorr.recording.format import PROMPT_TOKENS
from sglang_lilicorr.training import self_prompts
from sglang_lilicorr.training.online.client import Client
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.spool import Spool

_REFUSALS_AT_FIRST = 64


@dataclass
class Asked:
    """Of the prompts in their order, so a run resumes from a number."""

    prompts: int = 0
    refused: int = 0
    tokens: int = 0
    rows: int = 0
    """In the recording."""
    seconds: float = 0.0
    refusal: str = ""

    @classmethod
    def read(cls, path: Path) -> Asked:
        return cls(**json.loads(path.read_text())) if path.exists() else cls()


class Asker:
    def __init__(
        self, client: Client, tokenizer: PreTrainedTokenizerBase, spool: Spool, settings: Settings
    ) -> None:
        self._client, self._tokenizer = client, tokenizer
        self._spool, self._settings = spool, settings

    def run(self, path: Path, most_rows: float, report: Report) -> None:
        """`path` keeps the count. Beyond `most_rows`, the cap would delete the first answers."""
        asked, settings = Asked.read(path), self._settings
        began, prompts = time.monotonic() - asked.seconds, self._prompts(asked.prompts)
        limits = DATA_SHARE * settings.seconds, settings.tokens or math.inf, most_rows
        waiting: deque[Future[tuple[int, int]]] = deque()
        pool = ThreadPoolExecutor(settings.batch_size)
        with report.bar("The server writes answers") as update:
            try:
                while True:
                    spent = asked.seconds, asked.tokens, asked.rows
                    done = max(x / most for x, most in zip(spent, limits, strict=True))
                    update(done, f"{asked.tokens:,} tokens")
                    room = 2 * settings.batch_size - len(waiting) if done < 1 else 0
                    waiting += (pool.submit(self._ask, *x) for x in itertools.islice(prompts, room))
                    while done >= 1 and waiting and waiting[-1].cancel():
                        waiting.pop()
                    if not waiting:
                        break
                    _count(asked, waiting.popleft())
                    asked.seconds = time.monotonic() - began
                    with replacing(path, is_private=True) as scratch:
                        scratch.write_text(json.dumps(asdict(asked)))
            finally:
                pool.shutdown(cancel_futures=True)
        if asked.rows >= most_rows:
            report.say("The recording is full. For more answers, raise SGLANG_LILICORR_RECORD_GB.")

    def _prompts(self, start: int) -> Iterator[tuple[int, Conversation | None]]:
        """None is for one that the target writes."""
        share = 1 - self._settings.written_share
        for number in itertools.count(start):
            first, end = math.ceil(number * share), math.ceil((number + 1) * share)
            if end > len(self._spool):
                return
            yield number, next(iter(self._spool.read(first, end)), None)

    def _ask(self, number: int, prompt: Conversation | None) -> tuple[int, int]:
        """The tokens of the prompt and of the answer."""
        settings, seed = self._settings, self._settings.seed * 1_000_003 + number
        tokens = chat.encode(self._tokenizer, prompt or self._written(seed))
        sampling = {"temperature": settings.temperature, "max_new_tokens": settings.max_new_tokens}
        return len(tokens), len(self._client.generate(tokens, sampling_seed=seed, **sampling))

    def _written(self, seed: int) -> Conversation:
        tokens = opening = self_prompts.opening_of(self._tokenizer)
        for count, temperature, top_k in (
            (1, self_prompts.FIRST_TEMPERATURE, self_prompts.FIRST_TOP_K),
            (self_prompts.MAX_TOKENS, 1.0, self_prompts.TOP_K),
        ):
            sampling = {"temperature": temperature, "top_k": top_k, "sampling_seed": seed}
            tokens = tokens + self._client.generate(
                tokens, max_new_tokens=count, custom_params={"record": False}, **sampling
            )
        is_whole = len(tokens) - len(opening) <= self_prompts.MAX_TOKENS
        if not (text := self_prompts.text_of(self._tokenizer, tokens[len(opening) :], is_whole)):
            raise Refused("The target wrote an empty prompt.")
        return [{"role": "user", "content": text}]


def _count(asked: Asked, answer: Future[tuple[int, int]]) -> None:
    try:
        prompt, written = answer.result()
        asked.tokens += written
        asked.rows += min(prompt, PROMPT_TOKENS) + written
    except Refused as error:
        asked.refused, asked.refusal = asked.refused + 1, asked.refusal or str(error)
        if asked.refused >= _REFUSALS_AT_FIRST and not asked.tokens:
            raise LiLiCorrError(f"The server has refused every prompt so far. {error}") from None
    asked.prompts += 1
