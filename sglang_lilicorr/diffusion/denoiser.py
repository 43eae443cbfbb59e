"""A scheduler round's forwards and steps."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from sglang_lilicorr.diffusion.progress import progress_of
from sglang_lilicorr.diffusion.rows import STORE_BEFORE_READING, forward_batch_of, share_out
from sglang_lilicorr.diffusion.step import advance
from sglang_lilicorr.speculative.slots import BlockForward


class Denoiser:
    def __init__(self, runner: Any, config: Any) -> None:
        self._runner, self._config = runner, config
        self._forward = BlockForward(runner)
        self._forward.check_capture(config.block_size)
        self._rows = runner.max_running_requests
        self._fused = runner.prefill_attention_backend_str in STORE_BEFORE_READING
        self._steps = 0

    def run(self, reqs: Sequence[Any]) -> bool:
        """One step if the first done goes first; else every block to its end. True if replayed."""
        while True:
            replayed = self._step(reqs)
            reqs = [req for req in reqs if not progress_of(req).block.is_done]
            if self._config.first_done_first_out_mode or not reqs:
                return replayed

    def report(self) -> dict[str, Any]:
        return {
            "block_size": self._config.block_size,
            "mask_id": self._config.mask_id,
            "fused": self._fused,
            "forwards": dict(self._forward.counts),
            "steps": self._steps,
        }

    @torch.no_grad()
    def _step(self, reqs: Sequence[Any]) -> bool:
        size = self._config.block_size
        stepping, storing = share_out(reqs, self._rows, self._rows if self._fused else 1)
        rules = [progress_of(row.req).block.choices.rule for row in stepping]
        stepping.sort(key=lambda row: rules.index(progress_of(row.req).block.choices.rule))
        output = self._forward(forward_batch_of(stepping + storing, self._runner))
        for row in storing:
            progress_of(row.req).stored += size
        self._steps += len(stepping)
        if stepping:
            logits = self._logits(output.logits_output.full_logits[: len(stepping) * size])
            blocks = [progress_of(row.req).block for row in stepping]
            advance(blocks, logits.unflatten(0, (-1, size)), self._config.mask_id)
        return output.can_run_graph

    def _logits(self, hidden: Tensor) -> Tensor:
        """A hook ends the graph before the LM head, so rows that only store KV skip it."""
        model = self._runner.model
        metadata = LogitsMetadata(forward_mode=ForwardMode.DLLM_EXTEND)
        return model.logits_processor._get_logits(hidden, model.lm_head, metadata)
