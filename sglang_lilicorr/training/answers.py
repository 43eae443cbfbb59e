"""In the data stage, the target answers prompts until a budget is spent.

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

import torch

from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.data import Conversation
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
"""A batch of longer prompts gets fewer rows, so that its KV cache is no larger."""
SAVE_SECONDS = 120.0
"""How often work in progress is saved, in this stage and in training."""

Prompts = list[list[int]]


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
        self._given_in_pool = max(1, round(self._pool_size * (1 - settings.written_share)))
        """How many of a pool's prompts are the user's. The target writes the rest."""
        self._busy_processes = world
        """How many processes have a pool in the current round."""
        self._restart_clock()

    def run(self, keep_going: Callable[[Cost], bool]) -> None:
        """Write shards while `keep_going`, which is told the whole stage's cost so far."""
        # Without given prompts the target writes its own, and never runs out of them.
        pools = math.ceil(len(self._spool) / self._given_in_pool) or sys.maxsize
        for number in range(self._rank, pools, self._world):
            if not keep_going(stage_cost(self._folder)):
                return
            # The last round may have fewer pools than there are processes.
            first_pool_of_round = number - self._rank
            self._busy_processes = min(self._world, pools - first_pool_of_round)
            for index, batch in enumerate(self._batches_of(number)):
                path = self._folder / "shards" / f"{number:06d}-{index:03d}.safetensors"
                if not path.exists() and keep_going(stage_cost(self._folder)):
                    self._answer(batch, path, keep_going)

    def _batches_of(self, number: int) -> list[Prompts]:
        """Return a pool's batches. They are saved, so that a resumed run gets the same ones."""
        path = self._folder / "pools" / f"{number:06d}.json"
        if path.exists():
            return list(json.loads(path.read_text())["batches"])
        self._restart_clock()
        prompts = [self._target.encode(conversation) for conversation in self._gather(number)]
        # An answer needs two tokens to be of use, since its first is never drafted.
        limit = min(MAX_PROMPT_TOKENS, self._target.max_length - 2)
        usable = sorted((prompt for prompt in prompts if 0 < len(prompt) <= limit), key=len)
        batches = self._cut(usable)
        skipped = len(prompts) - len(usable)
        pool = {"batches": batches, "skipped": skipped, "cost": asdict(self._cost(0))}
        with replacing(path, is_private=True) as scratch:
            scratch.write_text(json.dumps(pool))
        return batches

    def _gather(self, number: int) -> list[Conversation]:
        """Return a pool's prompts: the user's, followed by those that the target writes now."""
        per_pool = self._given_in_pool
        given = self._spool.read(number * per_pool, (number + 1) * per_pool)
        wanted = self._pool_size
        if given:
            # The last pool may have fewer of the user's, and then gets fewer written ones too.
            wanted = round((self._pool_size - per_pool) * len(given) / per_pool)
        at_once = 2 * self._settings.batch_size
        generator = self._generator(number)
        written: list[str] = []
        for done in range(0, wanted, at_once):
            written += write_prompts(self._target, min(wanted - done, at_once), generator)
        if not given and not written:
            raise LiLiCorrError("The target writes only empty prompts. Give some with --prompts.")
        return given + [[{"role": "user", "content": text}] for text in dict.fromkeys(written)]

    def _cut(self, prompts: Prompts) -> list[Prompts]:
        """Cut prompts that are sorted by length into batches of similar lengths.

        `generate` prefills a batch only as far as its shortest prompt, and reads the rest of the
        others one token a step. So the lengths in a batch differ by one answer's at most.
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
        self._restart_clock()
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
            # Processes do not talk to each other, so assume that the others are as far as this one.
            processes = self._busy_processes
            in_progress = Cost(tokens * processes, self._cost(tokens).seconds * processes)
            return keep_going(cost_before + in_progress)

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
