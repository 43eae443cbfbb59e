"""This module reads and changes SGLang's sampling state, which has a row for each request."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative.spec_utils import GrammarTree, build_grammar_vocab_mask
from torch import Tensor

from sglang_lilicorr.interfaces import Barrier, LogitProcessor

ADJUST_LOGITS = "model_executor.model_runner.ModelRunner._preprocess_logits"
"""The function in which SGLang applies a prefill's penalties, masks and bias."""


def state_of(batch: ScheduleBatch) -> SamplingBatchInfo:
    """Build the sampling state of a batch whose requests the scheduler does not know."""
    return SamplingBatchInfo.from_schedule_batch(batch, batch.model_config.vocab_size)


def add_bias(info: SamplingBatchInfo, logits: Tensor) -> None:
    """Add each request's `logit_bias` to `logits` [N, Q, vocabulary], in place."""
    if info.logit_bias is not None:
        logits.add_(info.logit_bias.unsqueeze(1))


def processors_of(info: SamplingBatchInfo) -> dict[int, LogitProcessor]:
    """Return the custom logit processors, by batch row."""
    entries = info.custom_logit_processor.values() if info.has_custom_logit_processor else ()
    return {row: entry.processor for entry in entries for row in entry.rows}


def without_seeds_or_processors(info: SamplingBatchInfo) -> SamplingBatchInfo:
    return replace(info, sampling_seed=None, has_custom_logit_processor=False)


def as_greedy(info: SamplingBatchInfo) -> SamplingBatchInfo:
    """Return a copy that is marked as all greedy.

    SGLang's own mark stays false after the last request that samples has left the batch.
    """
    return replace(info, is_all_greedy=True)


def set_penalties(info: SamplingBatchInfo, apply: Callable[[Tensor], None]) -> None:
    """Make SGLang call `apply` on the logits in place of its own penalties."""
    info.acc_additive_penalties = info.acc_scaling_penalties = None
    info.penalizer_orchestrator = SimpleNamespace(is_required=True, apply=apply)


def grammar_mask(
    batch: ScheduleBatch, tree: GrammarTree, device: torch.device, barrier: Barrier | None
) -> GrammarMask | None:
    """Build the mask of the tokens that each request's grammar allows after each node."""
    return build_grammar_vocab_mask(
        reqs=batch.reqs,
        tree=tree,
        sampling_info=batch.sampling_info,
        device=device,
        barrier=barrier,
    )


def adjusted_logits(
    _runner: object, output: LogitsProcessorOutput, info: SamplingBatchInfo
) -> tuple[Tensor, SamplingBatchInfo]:
    """Pick the logits and the sampling state from the arguments of `ADJUST_LOGITS`."""
    return output.next_token_logits, info
