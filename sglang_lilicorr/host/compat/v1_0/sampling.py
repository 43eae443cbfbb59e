"""This module reads and changes SGLang's sampling state, which has a row for each request."""

import copy
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.sampling.grammar_mask import build_verify_grammar_mask
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from torch import Tensor

from sglang_lilicorr.interfaces import Barrier, LogitProcessor

ADJUST_LOGITS = "sampling.sampling_pipeline._adjust_before_watermark"
"""The function in which SGLang applies a prefill's penalties, masks and bias."""


def state_of(batch: ScheduleBatch) -> SamplingBatchInfo:
    """Build the sampling state of a batch whose requests the scheduler does not know."""
    vocab_size = batch.model_config.vocab_size
    # This version gathers the state from a pool, so copies of the requests get rows in a new one.
    reqs = [copy.copy(req) for req in batch.reqs]
    for row, req in enumerate(reqs):
        req.kv = SimpleNamespace(req_pool_idx=row)
    pool = SamplingParamsPool(len(reqs), vocab_size, batch.device)
    rows = torch.arange(len(reqs))
    pool.write(reqs)
    info = SamplingBatchInfo(vocab_size, batch.device)
    info.set_launch_state(reqs, pool.gather(rows.to(batch.device), rows), num_prefill_rows=0)
    return info


def add_bias(info: SamplingBatchInfo, logits: Tensor) -> None:
    """Add each request's `logit_bias` to `logits` [N, Q, vocabulary], in place."""
    if info.logit_bias is not None:
        info.logit_bias.apply(logits.flatten(0, 1), logits.shape[1])


def processors_of(info: SamplingBatchInfo) -> dict[int, LogitProcessor]:
    """Return the custom logit processors, by batch row."""
    entries = info.custom_logit_processors or ()
    return {row: entry.processor for entry in entries for row in entry.rows_host}


def without_seeds_or_processors(info: SamplingBatchInfo) -> SamplingBatchInfo:
    facts = msgspec.structs.replace(info.facts, seeded=False, custom_logit_processor=False)
    return replace(info, sampling_seeds=None, custom_logit_processors=None, facts=facts)


def as_greedy(info: SamplingBatchInfo) -> SamplingBatchInfo:
    """Return a copy that is marked as all greedy."""
    return replace(info, facts=msgspec.structs.replace(info.facts, all_greedy=True))


def set_penalties(info: SamplingBatchInfo, apply: Callable[[Tensor], None]) -> None:
    """Make SGLang call `apply` on the logits in place of its own penalties."""
    info.penalties = SimpleNamespace(apply=apply, commit=lambda _tokens: None)


def grammar_mask(
    batch: ScheduleBatch, tree: HostVerifyTree, device: torch.device, barrier: Barrier | None
) -> GrammarMask | None:
    """Build the mask of the tokens that each request's grammar allows after each node."""
    if barrier is not None:
        barrier()
    grammars = [req.grammar for req in batch.reqs]
    vocab_size = batch.sampling_info.vocab_size
    return build_verify_grammar_mask(
        grammars=grammars, tree=tree, vocab_size=vocab_size, device=device
    )


def adjusted_logits(logits: Tensor, info: SamplingBatchInfo) -> tuple[Tensor, SamplingBatchInfo]:
    """Pick the logits and the sampling state from the arguments of `ADJUST_LOGITS`."""
    return logits, info
