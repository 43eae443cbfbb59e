"""The data stage: the target answers prompts until a budget is spent.

Prompts are taken a pool at a time. A pool is sorted by length, cut into batches and saved, and each
batch becomes one shard. What exists on disk is done, so the stage needs no other state. Processes
take turns at pools and never wait for each other.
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

import torch

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.generate import Answer, generate
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.self_prompts import write_prompts
from sglang_lilicorr.training.settings import Settings
from sglang_lilicorr.training.shards import Cost, shard_cost, write_shard
from sglang_lilicorr.training.spool import Spool

BATCHES_IN_POOL = 4
MAX_PROMPT_TOKENS = 4096
USUAL_PROMPT_TOKENS = 160
"""A batch of longer prompts gets fewer rows, so that its cache is no larger."""
SAVE_SECONDS = 120.0


class AnswerWriter:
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
        self._target, self._spool, self._settings = target, spool, settings
        self._layer_ids, self._folder = layer_ids, folder
        self._rank, self._world = rank, world
        self._mark = (time.monotonic(), time.process_time())
        self._size = settings.batch_size * BATCHES_IN_POOL
        self._given_in_pool = max(1, round(self._size * (1 - settings.written_share)))
        self._busy = world  # The processes that have a pool in this round.

    def run(self, keep_going: Callable[[Cost], bool]) -> None:
        """Write shards while `keep_going`, which is told the whole stage's cost so far."""
        pools = math.ceil(len(self._spool) / self._given_in_pool) or sys.maxsize
        for number in range(self._rank, pools, self._world):
            if not keep_going(stage_cost(self._folder)):
                return
            self._busy = min(self._world, pools - number + self._rank)
            for index, batch in enumerate(self._pool(number)["batches"]):
                path = self._folder / "shards" / f"{number:06d}-{index:03d}.safetensors"
                if not path.exists() and keep_going(stage_cost(self._folder)):
                    self._answer(batch, path, keep_going)

    def _pool(self, number: int) -> dict[str, list[list[list[int]]]]:
        path = self._folder / "pools" / f"{number:06d}.json"
        if path.exists():
            return dict(json.loads(path.read_text()))
        share, at_once = self._given_in_pool, 2 * self._settings.batch_size
        given = self._spool.read(number * share, (number + 1) * share)
        wanted = round((self._size - share) * len(given) / share) if given else self._size
        self._restart_clock()
        written: list[str] = []
        generator = self._generator(number)
        for done in range(0, wanted, at_once):
            written += write_prompts(self._target, min(wanted - done, at_once), generator)
        if not given and not written:
            raise LiLiCorrError("The target writes only empty prompts. Give some with --prompts.")
        own = [[{"role": "user", "content": text}] for text in dict.fromkeys(written)]
        prompts = [self._target.encode(conversation) for conversation in given + own]
        limit = min(MAX_PROMPT_TOKENS, self._target.max_length - 2)
        usable = sorted((prompt for prompt in prompts if 0 < len(prompt) <= limit), key=len)
        pool = {"batches": self._cut(usable)}
        facts = {"skipped": len(prompts) - len(usable), "cost": asdict(self._cost(0))}
        with replacing(path, is_private=True) as scratch:
            scratch.write_text(json.dumps(pool | facts))
        return pool

    def _cut(self, prompts: list[list[int]]) -> list[list[list[int]]]:
        rows, new = self._settings.batch_size, self._settings.max_new_tokens
        batches: list[list[list[int]]] = []
        for prompt in prompts:
            last = batches[-1] if batches else []
            room = rows * (USUAL_PROMPT_TOKENS + new) // (len(prompt) + new)
            if last and len(last) < min(rows, room) and len(prompt) - len(last[0]) <= new:
                last.append(prompt)
            else:
                batches.append([prompt])
        # Alternate ends, so that a budget that stops inside a pool favours no length.
        ends = itertools.chain.from_iterable(zip(batches, reversed(batches), strict=True))
        return list(itertools.islice(ends, len(batches)))

    def _answer(
        self, prompts: list[list[int]], path: Path, keep_going: Callable[[Cost], bool]
    ) -> None:
        self._restart_clock()
        before, tokens, saved = stage_cost(self._folder), 0, time.monotonic()

        def on_step(written: int, so_far: Callable[[], list[Answer]]) -> bool:
            nonlocal tokens, saved
            tokens += written
            if time.monotonic() - saved > SAVE_SECONDS:  # After a kill these stay, cut short.
                write_shard(path, so_far(), self._cost(tokens))
                saved = time.monotonic()
            own = self._cost(tokens)  # The other processes are about as far.
            return keep_going(before + Cost(tokens * self._busy, own.seconds * self._busy))

        settings = self._settings
        answers = generate(
            self._target,
            prompts,
            self._layer_ids,
            settings.max_new_tokens,
            temperature=settings.temperature,
            generator=self._generator(int(path.stem.replace("-", "")) + (1 << 30)),
            on_step=on_step,
        )
        write_shard(path, answers, self._cost(tokens))

    def _generator(self, stream: int) -> torch.Generator:
        return torch.Generator().manual_seed(self._settings.seed * 1_000_003 + stream)

    def _restart_clock(self) -> None:
        self._mark = (time.monotonic(), time.process_time())

    def _cost(self, tokens: int) -> Cost:
        wall, cpu = self._mark
        return Cost(tokens, (time.monotonic() - wall) / self._busy, time.process_time() - cpu)


def stage_cost(folder: Path) -> Cost:
    """What all processes have spent on the answers that are on disk."""
    shards = (shard_cost(path) for path in (folder / "shards").glob("*.safetensors"))
    pools = (Cost(**json.loads(p.read_text())["cost"]) for p in (folder / "pools").glob("*.json"))
    return sum(itertools.chain(shards, pools), Cost())


def skipped_prompts(folder: Path) -> int:
    return sum(json.loads(p.read_text())["skipped"] for p in (folder / "pools").glob("*.json"))
