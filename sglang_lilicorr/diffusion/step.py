"""Takes one unmasking step for a batch of blocks, each under its own rule.

The rules decide on the device. All their results then come to the host in a single copy, so the
host waits for the device only once in a step.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_algorithms import Rule, Step
from sglang_lilicorr.diffusion import logprobs
from sglang_lilicorr.diffusion.block import Block
from sglang_lilicorr.diffusion.sampling import draw_blocks
from sglang_lilicorr.kernels.logit_stats import logit_stats
from sglang_lilicorr.kernels.transfer import upload

_GIVEN, _MASKED, _REVEALED = range(3)
"""The states that a position can be in."""
_UNCHANGED = -1


class _Decision(NamedTuple):
    """Holds what the rules have decided for some blocks, on the device. Each tensor is [N, B]."""

    written: Tensor
    """The token to write at each position, or `_UNCHANGED`."""
    top: Tensor
    """The likeliest token, from which lookahead guesses the block's next states."""
    top_probability: Tensor


def advance(
    blocks: Sequence[Block], logits: Tensor, mask_id: int, keeps_predictions: bool = False
) -> None:
    """Write into `blocks` the tokens that their rules choose. This changes `logits` [N, B, V] too.

    Adjacent blocks with equal rules share their kernel launches, so sort the blocks by rule.
    """
    # 1. Each rule decides for its run of blocks.
    decisions = []
    first = 0
    for rule, run in groupby(blocks, lambda block: block.options.rule):
        group = list(run)
        decisions.append(_decide(rule, group, logits[first : first + len(group)], mask_id))
        first += len(group)
    decision = _Decision(*map(torch.cat, zip(*decisions, strict=True)))

    # 2. All results are packed into one tensor, and copied to the host.
    packed_logprobs = [
        logprobs.pack(logits[row], decision.written[row].clamp(min=0), mask_id, wanted)
        for row, block in enumerate(blocks)
        if (wanted := block.options.logprobs) is not None
    ]
    predictions = []
    if keeps_predictions:
        predictions.append(torch.stack([decision.top.float(), decision.top_probability], dim=2))
    parts = decision.written.float(), *predictions, *packed_logprobs
    values = iter(torch.cat([part.flatten() for part in parts]).tolist())

    # 3. The blocks take their results from `values`, in the order in which they were packed.
    _read_tokens(blocks, values)
    if keeps_predictions:
        _read_predictions(blocks, values)
    _read_logprobs(blocks, values, row_sizes=(packed.shape[1] for packed in packed_logprobs))


def _decide(rule: Rule, blocks: Sequence[Block], logits: Tensor, mask_id: int) -> _Decision:
    """Compute the statistics that a rule reads, and ask it which positions to write."""
    tokens, states, sampled = upload(list(map(_describe, blocks)), logits.device).unbind(1)
    _add_biases(rule, blocks, tokens, logits)
    stats = logit_stats(logits.flatten(0, 1), mask_id)
    top, top_probability, margin, entropy, peak, total = (stat.view_as(tokens) for stat in stats)

    def probability(ids: Tensor) -> Tensor:
        return (logits.gather(2, ids) - peak.unsqueeze(2)).exp() / total.unsqueeze(2)

    picks = top
    confidence = top_probability
    if any(block.options.sampling for block in blocks):
        picks = draw_blocks(blocks, logits, mask_id, top)
        drawn_probability = probability(picks.unsqueeze(2)).squeeze(2)
        confidence = torch.where(sampled.bool(), drawn_probability, top_probability)

    memory = _stack_memories(rule, blocks, logits)
    step = Step(
        tokens=tokens,
        masked=states == _MASKED,
        editable=states == _REVEALED,
        picks=picks,
        top=top,
        confidence=confidence,
        margin=margin,
        entropy=entropy,
        sampled=sampled.bool(),
        memory=memory,
        probability=probability,
    )
    is_written, chosen, memory = rule.decide(step)
    if memory.numel():
        for block, block_memory in zip(blocks, memory, strict=True):
            block.memory = block_memory
    # A rule may name tokens of its own, but the mask must never be written.
    chosen = torch.where(chosen == mask_id, picks, chosen)
    return _Decision(torch.where(is_written, chosen, _UNCHANGED), top, top_probability)


def _describe(block: Block) -> list[list[int]]:
    """Return three rows to upload: each position's token, its state, and whether it samples."""
    states = [_REVEALED if step else _MASKED for step in block.written_at]
    states[: block.given] = [_GIVEN] * block.given
    return [block.tokens, states, [block.options.sampling is not None] * len(states)]


def _add_biases(rule: Rule, blocks: Sequence[Block], tokens: Tensor, logits: Tensor) -> None:
    """Add each request's `logit_bias` and the rule's own offsets to `logits`."""
    for block_logits, block in zip(logits, blocks, strict=True):
        if block.options.bias is not None:
            ids, amounts = block.options.bias
            block_logits.index_add_(1, ids, amounts.expand(len(block_logits), -1))
    if (offsets := rule.logit_offsets(tokens)) is not None:
        ids, amounts = offsets
        logits.scatter_add_(2, ids.unsqueeze(2), amounts.unsqueeze(2))


def _stack_memories(rule: Rule, blocks: Sequence[Block], logits: Tensor) -> Tensor:
    """Return what the rule kept from each block's last step, with zeros before the first."""
    size = logits.shape[1]
    zeros = logits.new_zeros(len(blocks), size, rule.memory_size(size))
    if not zeros.numel():
        return zeros
    pairs = zip(zeros, blocks, strict=True)
    return torch.stack([blank if block.memory is None else block.memory for blank, block in pairs])


def _read_tokens(blocks: Sequence[Block], values: Iterator[float]) -> None:
    for block in blocks:
        written = islice(values, len(block.tokens))
        block.write({index: int(token) for index, token in enumerate(written) if token >= 0})


def _read_predictions(blocks: Sequence[Block], values: Iterator[float]) -> None:
    for block in blocks:
        block.predictions = [(int(next(values)), next(values)) for _ in block.tokens]


def _read_logprobs(
    blocks: Sequence[Block], values: Iterator[float], row_sizes: Iterator[int]
) -> None:
    """Every position has a row in `values`, but only those that this step wrote keep theirs."""
    for block in blocks:
        if (wanted := block.options.logprobs) is None:
            continue
        row_size = next(row_sizes)
        for index, step in enumerate(block.written_at):
            row = list(islice(values, row_size))
            if step == block.steps:
                block.logprobs[index] = logprobs.unpack(row, wanted)
