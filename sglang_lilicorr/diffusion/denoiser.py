"""A scheduler round's forwards and steps."""

from collections.abc import Mapping

import torch

from sglang_lilicorr.diffusion.config import DiffusionConfig
from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.diffusion.rows import schedule_rows
from sglang_lilicorr.diffusion.step import advance
from sglang_lilicorr.host.api import DiffusionRunner, Request


class Denoiser:
    def __init__(self, config: DiffusionConfig, runner: DiffusionRunner) -> None:
        self.config, self.runner = config, runner
        self.steps = 0

    def run(self, progress: Mapping[Request, Progress]) -> bool:
        """One step if the first done goes first; else every block to its end. True if replayed."""
        while True:
            replayed = self.step(progress)
            progress = {req: own for req, own in progress.items() if not own.block.is_done}
            if self.config.first_done_first_out or not progress:
                return replayed

    @torch.no_grad()
    def step(self, progress: Mapping[Request, Progress]) -> bool:
        size, rows = self.config.block_size, self.config.rows
        stepping, storing = schedule_rows(progress, rows, rows if self.config.is_fused else 1)
        rules = [progress[row.req].block.choices.rule for row in stepping]
        stepping.sort(key=lambda row: rules.index(progress[row.req].block.choices.rule))
        hidden, replayed = self.runner.forward(stepping + storing)
        for row in storing:
            progress[row.req].stored += size
        self.steps += len(stepping)
        if stepping:
            logits = self.runner.logits(hidden[: len(stepping) * size])
            blocks = [progress[row.req].block for row in stepping]
            advance(blocks, logits.unflatten(0, (-1, size)), self.config.mask_id)
        return replayed
