"""The data stage of `train --server`, in which the server answers prompts and records them."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.data import Conversation, chat
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import Refused
from sglang_lilicorr.recording.consent import FOR_TRAINING
from sglang_lilicorr.recording.format import PROMPT_TOKENS
from sglang_lilicorr.training import self_prompts
from sglang_lilicorr.training.online.client import Client
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import DATA_SHARE, Settings
from sglang_lilicorr.training.spool import Spool

_MAX_REFUSALS_WITHOUT_AN_ANSWER = 64
_SEED_STRIDE = 1_000_003
"""The prompts' seeds under consecutive values of --seed begin this far apart."""
_WRITING_SALT = "lilicorr writes prompts"
"""Keeps a written prompt out of the prefix cache that its answer's request reads.

The server would not compute a cached prompt again, so the recording would lack its hidden states.
"""


class _Lengths(NamedTuple):
    """The numbers of tokens in one answered request."""

    prompt: int
    answer: int


@dataclass
class AnswerProgress:
    """How far the stage has come. It is saved after each prompt, under these field names."""

    prompts: int = 0
    """Prompts are counted in their order, so this is also the one at which a run resumes."""
    refused: int = 0
    tokens: int = 0
    """The number of answer tokens."""
    rows: int = 0
    """The number of tokens in the recording, of prompts and of answers."""
    seconds: float = 0.0
    refusal: str = ""
    """The reason for the first refusal."""

    @classmethod
    def read(cls, path: Path) -> AnswerProgress:
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, path: Path) -> None:
        with replacing(path, is_private=True) as scratch:
            scratch.write_text(json.dumps(asdict(self)))

    def count(self, request: Future[_Lengths]) -> None:
        """Wait for the next prompt's request, and add its outcome."""
        try:
            lengths = request.result()
        except Refused as error:
            self.refused += 1
            self.refusal = self.refusal or str(error)
            if self.refused >= _MAX_REFUSALS_WITHOUT_AN_ANSWER and not self.tokens:
                raise LiLiCorrError(
                    f"The server has refused every prompt so far. {error}"
                ) from None
        else:
            self.tokens += lengths.answer
            self.rows += min(lengths.prompt, PROMPT_TOKENS) + lengths.answer
        self.prompts += 1


class PromptSender:
    """Keeps the server busy with prompts until the budget is spent or the prompts run out."""

    def __init__(
        self, client: Client, tokenizer: PreTrainedTokenizerBase, spool: Spool, settings: Settings
    ) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._spool = spool
        self._settings = settings

    def run(self, progress_file: Path, max_rows: float, report: Report) -> None:
        """Stop at `max_rows` too, beyond which the recording would delete its first answers."""
        progress = AnswerProgress.read(progress_file)
        began = time.monotonic() - progress.seconds
        prompts = self._numbered_prompts(start=progress.prompts)
        requests: deque[Future[_Lengths]] = deque()
        # Answers are counted in order. The extra requests keep the server busy behind a slow one.
        max_requests = 2 * self._settings.batch_size
        pool = ThreadPoolExecutor(self._settings.batch_size)
        with report.bar("The server writes answers") as update:
            try:
                while True:
                    share_spent = self._share_spent(progress, max_rows)
                    update(share_spent, f"{progress.tokens:,} tokens")
                    if share_spent < 1:
                        room = max_requests - len(requests)
                        for number, prompt in itertools.islice(prompts, room):
                            requests.append(pool.submit(self._send, number, prompt))
                    else:
                        # A request that has begun cannot be cancelled, so it is still counted.
                        while requests and requests[-1].cancel():
                            requests.pop()
                    if not requests:
                        break
                    progress.count(requests.popleft())
                    progress.seconds = time.monotonic() - began
                    progress.save(progress_file)
            finally:
                pool.shutdown(cancel_futures=True)
        if progress.rows >= max_rows:
            report.say("The recording is full. For more answers, raise SGLANG_LILICORR_RECORD_GB.")

    def _share_spent(self, progress: AnswerProgress, max_rows: float) -> float:
        """How much is used of the budget that is nearest to its end: time, tokens or disk."""
        return max(
            progress.seconds / (DATA_SHARE * self._settings.seconds),
            progress.tokens / (self._settings.tokens or math.inf),
            progress.rows / max_rows,
        )

    def _numbered_prompts(self, start: int) -> Iterator[tuple[int, Conversation | None]]:
        """The user's prompts, evenly mixed with None for each that the target is to write."""
        users_share = 1 - self._settings.written_share
        for number in itertools.count(start):
            # A number takes the user's next prompt whenever this rounded count goes up.
            used_before = math.ceil(number * users_share)
            used_after = math.ceil((number + 1) * users_share)
            if used_after > len(self._spool):
                return
            yield number, next(iter(self._spool.read(used_before, used_after)), None)

    def _send(self, number: int, prompt: Conversation | None) -> _Lengths:
        seed = self._settings.seed * _SEED_STRIDE + number
        tokens = chat.encode(self._tokenizer, prompt or self._write_prompt(seed))
        answer = self._client.generate(
            tokens,
            sampling_seed=seed,
            temperature=self._settings.temperature,
            max_new_tokens=self._settings.max_new_tokens,
            custom_params=FOR_TRAINING,
        )
        return _Lengths(len(tokens), len(answer))

    def _write_prompt(self, seed: int) -> Conversation:
        """Have the server write a prompt, as `self_prompts` has a local target do."""
        opening = self_prompts.opening_of(self._tokenizer)
        # These two requests are not answers, so they stay out of the recording.
        generate = partial(
            self._client.generate,
            cache_salt=_WRITING_SALT,
            sampling_seed=seed,
            custom_params={"record": False},
        )
        written = generate(
            opening,
            max_new_tokens=1,
            temperature=self_prompts.FIRST_TEMPERATURE,
            top_k=self_prompts.FIRST_TOP_K,
        )
        written += generate(
            opening + written,
            max_new_tokens=self_prompts.MAX_TOKENS,
            temperature=1.0,
            top_k=self_prompts.TOP_K,
        )
        # A prompt that used up both requests' tokens was cut off, and did not end by itself.
        is_whole = len(written) <= self_prompts.MAX_TOKENS
        text = self_prompts.text_of(self._tokenizer, written, is_whole)
        if not text:
            raise Refused("The target wrote an empty prompt.")
        return [{"role": "user", "content": text}]
