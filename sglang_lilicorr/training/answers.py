"""In the data stage, the target answers prompts, or reads their answers, until a budget is spent.

Prompts are taken a pool at a time. A pool is sorted by length, cut into batches and saved, and each
batch becomes one shard. A shard on disk is finished work, so resuming needs no other state.
Processes take turns at pools and never wait for each other.
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

import torch

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.data import Conversation, chat
from sglang_lilicorr.data.given_answers import GivenAnswer, split_answer
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import Answer, generate
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.hf_target.teacher_force import teacher_force
from sglang_lilicorr.training.self_prompts import write_prompts
from sglang_lilicorr.training.settings import Settings
from sglang_lilicorr.training.shards import Cost, shard_cost, write_shard
from sglang_lilicorr.training.spool import Spool

BATCHES_IN_POOL = 4
MAX_PROMPT_TOKENS = 4096
USUAL_PROMPT_TOKENS = 160
"""A batch of longer prompts gets fewer rows, so that its KV cache is no larger."""
LEAST_GIVEN_TOKENS = 16
"""A shorter given answer, such as a label, teaches too little. The target writes another."""
SAVE_SECONDS = 120.0
"""How often work in progress is saved, in this stage and in training."""

Prompts = list[list[int]]


class GivenBatch(TypedDict):
    """Holds prompts that are followed by their given answers, and where each answer starts."""

    texts: list[list[int]]
    starts: list[int]


class AnswerWriter:
    """Has the target answer this process's share of the prompts, and stores the answers."""

    def __init__(
        self,
        target: Target,
        spool: Spool,
        settings: Settings,
        layer_ids: tuple[int, ...],
        folder: Path,
        rank: int,
        world: int,
    ) -> None:
        self._target = target
        self._spool = spool
        self._settings = settings
        self._layer_ids = layer_ids
        self._folder = folder
        self._rank = rank
        self._world = world
        self._pool_size = settings.batch_size * BATCHES_IN_POOL
        self._spooled_in_pool = max(1, round(self._pool_size * (1 - settings.written_share)))
        """How many of a pool's prompts are the user's. The target writes the rest."""
        self._busy_processes = world
        """How many processes have a pool in the current round."""
        self._restart_clock()

    def run(self, keep_going: Callable[[Cost], bool]) -> None:
        """Write shards while `keep_going`, which is told the whole stage's cost so far."""
        # Without the user's prompts the target writes its own, and never runs out of them.
        pools = math.ceil(len(self._spool) / self._spooled_in_pool) or sys.maxsize
        for number in range(self._rank, pools, self._world):
            if not keep_going(stage_cost(self._folder)):
                return
            # The last round may have fewer pools than there are processes.
            first_pool_of_round = number - self._rank
            self._busy_processes = min(self._world, pools - first_pool_of_round)
            for name, batch in self._batches_of(number):
                path = self._folder / "shards" / f"{number:06d}-{name}.safetensors"
                if not path.exists() and keep_going(stage_cost(self._folder)):
                    self._restart_clock()
                    if isinstance(batch, dict):
                        self._read_given(batch, path, keep_going)
                    else:
                        self._answer(batch, path, keep_going)

    def _batches_of(self, number: int) -> list[tuple[str, Prompts | GivenBatch]]:
        """Return a pool's batches by name. They are saved, so a resumed run gets the same ones."""
        path = self._folder / "pools" / f"{number:06d}.json"
        if not path.exists():
            pool = self._make_pool(number)
            with replacing(path, is_private=True) as scratch:
                scratch.write_text(json.dumps(pool))
        saved = json.loads(path.read_text())
        written = [(f"{index:03d}", batch) for index, batch in enumerate(saved["batches"])]
        given = [
            (f"{index:03d}-given", batch) for index, batch in enumerate(saved.get("given", []))
        ]
        # The two kinds alternate, so that a budget that ends in a pool has both.
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(written, given))
        return [named for named in in_turn if named]

    def _make_pool(self, number: int) -> dict[str, object]:
        self._restart_clock()
        # An answer needs two tokens to be of use, since its first is never drafted.
        limit = min(MAX_PROMPT_TOKENS, self._target.max_length - 2)
        share = self._settings.given_answers
        to_answer: Prompts = []
        to_read: list[tuple[list[int], int]] = []
        skipped = 0
        for place, (conversation, answer) in enumerate(map(split_answer, self._gather(number))):
            prompt = self._target.encode(conversation)
            if not 0 < len(prompt) <= limit:
                skipped += 1
                continue
            # This takes an evenly spaced share. The target always answers a pool's first prompt.
            is_taken = int((place + 1) * share) > int(place * share)
            given = self._encode_given(conversation, answer) if answer and is_taken else []
            if len(given) >= min(LEAST_GIVEN_TOKENS, self._settings.max_new_tokens):
                to_read.append(((prompt + given)[: self._target.max_length], len(prompt)))
            else:
                to_answer.append(prompt)
        size = self._settings.batch_size
        parts = (to_read[at : at + size] for at in range(0, len(to_read), size))
        return {
            "batches": self._cut(sorted(to_answer, key=len)),
            "given": [
                GivenBatch(texts=[text for text, _ in part], starts=[start for _, start in part])
                for part in parts
            ],
            "skipped": skipped,
            "cost": asdict(self._cost(0)),
        }

    def _encode_given(self, prompt: Conversation, answer: GivenAnswer) -> list[int]:
        """Return an answer's tokens, ending where one that the target wrote would have ended."""
        tokens = chat.encode_answer(self._target.tokenizer, prompt, answer)
        stops = (n for n, token in enumerate(tokens, 1) if token in self._target.stop_tokens)
        return tokens[: min(next(stops, len(tokens)), self._settings.max_new_tokens)]

    def _gather(self, number: int) -> list[Conversation]:
        """Return a pool's prompts: the user's, followed by those that the target writes now."""
        per_pool = self._spooled_in_pool
        spooled = self._spool.read(number * per_pool, (number + 1) * per_pool)
        wanted = self._pool_size
        if spooled:
            # The last pool may have fewer of the user's, and then gets fewer written ones too.
            wanted = round((self._pool_size - per_pool) * len(spooled) / per_pool)
        at_once = 2 * self._settings.batch_size
        generator = self._generator(number)
        written: list[str] = []
        for done in range(0, wanted, at_once):
            written += write_prompts(self._target, min(wanted - done, at_once), generator)
        if not spooled and not written:
            raise LiLiCorrError("The target writes only empty prompts. Give some with --prompts.")
        return spooled + [[{"role": "user", "content": text}] for text in dict.fromkeys(written)]

    def _cut(self, prompts: Prompts) -> list[Prompts]:
        """Cut prompts that are sorted by length into batches of similar lengths.

        Every row's KV cache is as long as the longest, and some targets can prefill only as far as
        the shortest. So the lengths in a batch differ by one answer's at most.
        """
        batch_size = self._settings.batch_size
        answer_tokens = self._settings.max_new_tokens
        cache_tokens = batch_size * (USUAL_PROMPT_TOKENS + answer_tokens)
        batches: list[Prompts] = []
        for prompt in prompts:
            last = batches[-1] if batches else []
            most_rows = min(batch_size, cache_tokens // (len(prompt) + answer_tokens))
            if last and len(last) < most_rows and len(prompt) - len(last[0]) <= answer_tokens:
                last.append(prompt)
            else:
                batches.append([prompt])
        # Short and long batches alternate, so that a budget that ends in a pool favours neither.
        from_both_ends = itertools.chain.from_iterable(zip(batches, reversed(batches), strict=True))
        return list(itertools.islice(from_both_ends, len(batches)))

    def _answer(self, prompts: Prompts, path: Path, keep_going: Callable[[Cost], bool]) -> None:
        """Answer one batch into the shard at `path`. If the budget ends, answers are cut short."""
        cost_before = stage_cost(self._folder)
        tokens = 0
        saved_at = time.monotonic()

        def on_step(written: int, so_far: Callable[[], list[Answer]]) -> bool:
            nonlocal tokens, saved_at
            tokens += written
            # If the run is killed, the answers stay as far as they were last saved.
            if time.monotonic() - saved_at > SAVE_SECONDS:
                write_shard(path, so_far(), self._cost(tokens))
                saved_at = time.monotonic()
            return keep_going(cost_before + self._cost_in_progress(tokens))

        # The digits of a shard's name number its random stream. The offset keeps that apart from
        # the streams that write prompts, which have their pool's number.
        stream = int(path.stem.replace("-", "")) + (1 << 30)
        answers = generate(
            self._target,
            prompts,
            self._layer_ids,
            self._settings.max_new_tokens,
            temperature=self._settings.temperature,
            generator=self._generator(stream),
            on_step=on_step,
        )
        write_shard(path, answers, self._cost(tokens))

    def _read_given(
        self, batch: GivenBatch, path: Path, keep_going: Callable[[Cost], bool]
    ) -> None:
        """Teacher-force one batch into the shard at `path`, as far as the budget reaches."""
        cost_before = stage_cost(self._folder)
        answers = []
        tokens = 0
        for answer in teacher_force(self._target, batch["texts"], batch["starts"], self._layer_ids):
            answers.append(answer)
            tokens += len(answer.tokens) - answer.start
            if not keep_going(cost_before + self._cost_in_progress(tokens)):
                break
        write_shard(path, answers, self._cost(tokens))

    def _cost_in_progress(self, tokens: int) -> Cost:
        """Processes do not talk to each other, so assume that the others are as far as this one."""
        processes = self._busy_processes
        return Cost(tokens * processes, self._cost(tokens).seconds * processes)

    def _generator(self, stream: int) -> torch.Generator:
        """Return a generator that depends only on the seed and `stream`, not on earlier work."""
        return torch.Generator().manual_seed(self._settings.seed * 1_000_003 + stream)

    def _restart_clock(self) -> None:
        self._wall_start = time.monotonic()
        self._cpu_start = time.process_time()

    def _cost(self, tokens: int) -> Cost:
        """Return this process's cost since the clock was restarted."""
        seconds = (time.monotonic() - self._wall_start) / self._busy_processes
        return Cost(tokens, seconds, time.process_time() - self._cpu_start)


def stage_cost(folder: Path) -> Cost:
    """Return what all processes have spent on the answers that are on disk."""
    shards = (shard_cost(path) for path in (folder / "shards").glob("*.safetensors"))
    pools = (Cost(**json.loads(p.read_text())["cost"]) for p in (folder / "pools").glob("*.json"))
    return sum(itertools.chain(shards, pools), Cost())


def skipped_prompts(folder: Path) -> int:
    """Count the prompts that were left out because they were empty or too long."""
    return sum(json.loads(p.read_text())["skipped"] for p in (folder / "pools").glob("*.json"))
