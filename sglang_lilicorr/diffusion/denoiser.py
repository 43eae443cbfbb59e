"""A scheduler round's forwards and steps."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

import dllm_algorithms
from sglang_lilicorr.diffusion.block import Block
from sglang_lilicorr.diffusion.config import DiffusionConfig
from sglang_lilicorr.diffusion.lookahead import Lookahead, Place, State
from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.diffusion.rows import schedule_causal_rows, schedule_rows
from sglang_lilicorr.diffusion.step import advance
from sglang_lilicorr.interfaces import DiffusionRunner, Ranks, Request, Row
from sglang_lilicorr.kernels.transfer import upload

_AT_ONCE = dllm_algorithms.create("low_confidence", {"threshold": 0})


class Denoiser:
    def __init__(self, config: DiffusionConfig, runner: DiffusionRunner, ranks: Ranks) -> None:
        self.config, self.runner = config, runner
        self.lookahead = Lookahead(config, runner, ranks)
        self.steps = 0
        self._ended = 0.0

    def run(self, progress: Mapping[Request, Progress]) -> bool:
        """One forward if the first done goes first; else every block to its end.

        True if it was replayed.
        """
        while True:
            replayed = self.step(progress)
            progress = {req: own for req, own in progress.items() if not own.done}
            if self.config.first_done_first_out or not progress:
                return replayed

    @torch.no_grad()
    def step(self, progress: Mapping[Request, Progress]) -> bool:
        """A forward, each block's step, and one more for each guess that its block then reaches."""
        size, rows = self.config.block_size, self.config.rows
        if self.config.is_causal:
            stepping, storing = schedule_causal_rows(progress, rows)
        else:
            stepping, storing = schedule_rows(progress, rows, rows if self.config.is_fused else 1)
        rules = [progress[row.req].block.options.rule for row in stepping]
        stepping.sort(key=lambda row: rules.index(progress[row.req].block.options.rule))
        guesses = self.lookahead.plan(progress, stepping, len(stepping) + len(storing))
        hidden, replayed = self.runner.forward(stepping + storing + guesses.rows)
        for row in storing:
            progress[row.req].stored = min(row.start + size, progress[row.req].block.start)
        if self.config.is_causal:
            self._begin_blocks(progress, storing, hidden[len(stepping) * size :])

        reqs = [row.req for row in stepping]
        self._advance([progress[req] for req in reqs], hidden[: len(reqs) * size], is_real=True)
        first, ranks = time.perf_counter(), list[int]()
        while hits := _reached(reqs, progress, guesses.places):
            reqs = [*hits]
            starts = (place.row * size for place in hits.values())
            index = upload([at + i for at in starts for i in range(size)], hidden.device)
            self._advance([progress[req] for req in reqs], hidden[index], is_real=False)
            ranks += (place.rank for place in hits.values())

        # A block with a hint has had a step in the forward before, so the server was not idle.
        began, self._ended = self._ended, time.perf_counter()
        has_prompt = len(storing) > 2 * len(stepping)
        self.lookahead.learn(
            guesses, ranks, (first - began) * (not has_prompt), self._ended - first
        )
        return replayed

    def _begin_blocks(
        self, progress: Mapping[Request, Progress], storing: list[Row], hidden: Tensor
    ) -> None:
        """The last known token predicts a block's first, which is output as a block of its own."""
        size, mask_id, lasts = self.config.block_size, self.config.mask_id, {}
        for place, row in enumerate(storing):
            block = progress[row.req].block
            if not block.given and block.start <= row.start + size:
                lasts[row.req] = place * size + block.start - 1 - row.start
        if not lasts:
            return
        own = [progress[req] for req in lasts]
        firsts = [
            Block(replace(one.block.options, rule=_AT_ONCE), one.block.start, 0, [mask_id], [0])
            for one in own
        ]
        logits = self.runner.logits(hidden[upload([*lasts.values()], hidden.device)])
        advance(firsts, logits.unsqueeze(1), mask_id)
        for one, first in zip(own, firsts, strict=True):
            one.done.append(first)
            one.block.tokens[0], one.block.given = first.tokens[0], 1

    def _advance(self, progress: list[Progress], hidden: Tensor, is_real: bool) -> None:
        if not progress:
            return
        self.steps += len(progress)
        logits = self.runner.logits(hidden).unflatten(0, (len(progress), -1))
        blocks, mask_id = [own.block for own in progress], self.config.mask_id
        advance(blocks, logits, mask_id, hints=self.config.lookahead != 0)
        for own, block in zip(progress, blocks, strict=True):
            own.hunches = [hunch for hunch in own.hunches if hunch.follow(block)]
            if block.is_done:
                if is_real and not (block.changed or self.config.is_causal):
                    own.stored = block.end
                own.done.append(block)
                own.block = block.following(mask_id)


def _reached(
    reqs: list[Request], progress: Mapping[Request, Progress], places: dict[State, Place]
) -> dict[Request, Place]:
    """The guesses that are now their blocks' real states. Each is used once."""
    hits = {}
    for req in reqs if places else ():
        finished = tuple(tuple(block.tokens) for block in progress[req].done)
        if place := places.pop(State(req, tuple(progress[req].block.tokens), finished), None):
            hits[req] = place
    return hits
