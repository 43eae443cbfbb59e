"""One unmasking step for a batch of blocks, whatever their rules. The host waits once."""

from collections.abc import Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from dllm_algorithms import Rule, Step
from sglang_lilicorr.diffusion import logprobs
from sglang_lilicorr.diffusion.block import Block
from sglang_lilicorr.diffusion.sampling import draw_blocks
from sglang_lilicorr.kernels.logit_stats import logit_stats
from sglang_lilicorr.kernels.transfer import upload

_GIVEN, _MASKED, _REVEALED = range(3)


def advance(blocks: Sequence[Block], logits: Tensor, mask_id: int, hints: bool = False) -> None:
    """Write into `blocks` what their rules choose. `logits` [N, B, V] is changed too.

    Neighbours with equal rules share their launches.
    """
    results, first = [], 0
    for rule, equal in groupby(blocks, lambda block: block.options.rule):
        group = list(equal)
        results.append(_decide(rule, group, logits[first : first + len(group)], mask_id))
        first += len(group)
    written, tops, chances = (torch.cat(part) for part in zip(*results, strict=True))
    packs = [
        logprobs.pack(logits[row], written[row].clamp(min=0), mask_id, wanted)
        for row, block in enumerate(blocks)
        if (wanted := block.options.logprobs) is not None
    ]
    hinted = [torch.stack([tops.float(), chances], dim=2)] if hints else []
    values = iter(torch.cat([x.flatten() for x in (written.float(), *hinted, *packs)]).tolist())

    size, widths = written.shape[1], (pack.shape[1] for pack in packs)
    for block in blocks:
        block.write({at: int(token) for at, token in enumerate(islice(values, size)) if token >= 0})
    for block in blocks if hints else ():
        block.hint = [(int(next(values)), next(values)) for _ in range(size)]
    for block in blocks:
        if (wanted := block.options.logprobs) is not None:
            width = next(widths)
            for place, step in enumerate(block.written_at):
                row = list(islice(values, width))
                if step == block.steps:
                    block.logprobs[place] = logprobs.unpack(row, wanted)


def _decide(
    rule: Rule, blocks: Sequence[Block], logits: Tensor, mask_id: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each [N, B]: the token to write, or -1; the likeliest token; and its probability."""
    tokens, states, sampled = upload([_describe(b) for b in blocks], logits.device).unbind(1)
    for own, block in zip(logits, blocks, strict=True):
        if block.options.bias is not None:
            biased, amounts = block.options.bias
            own.index_add_(1, biased, amounts.expand(len(own), -1))
    if (offsets := rule.logit_offsets(tokens)) is not None:
        logits.scatter_add_(2, offsets[0].unsqueeze(2), offsets[1].unsqueeze(2))
    stats = logit_stats(logits.flatten(0, 1), mask_id)
    top, confidence, margin, entropy, peak, total = (stat.view_as(tokens) for stat in stats)

    def probability(ids: Tensor) -> Tensor:
        return (logits.gather(2, ids) - peak.unsqueeze(2)).exp() / total.unsqueeze(2)

    picks, chances = top, confidence
    if any(block.options.sampling for block in blocks):
        picks = draw_blocks(blocks, logits, mask_id, top)
        drawn = probability(picks.unsqueeze(2)).squeeze(2)
        confidence = torch.where(sampled.bool(), drawn, confidence)

    size = tokens.shape[1]
    memory = logits.new_zeros(len(blocks), size, rule.memory_size(size))
    if memory.numel():
        pairs = zip(memory, blocks, strict=True)
        memory = torch.stack([blank if b.memory is None else b.memory for blank, b in pairs])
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
    writes, chosen, memory = rule.decide(step)
    if memory.numel():
        for block, own in zip(blocks, memory, strict=True):
            block.memory = own
    return torch.where(writes, torch.where(chosen == mask_id, picks, chosen), -1), top, chances


def _describe(block: Block) -> list[list[int]]:
    states = [_REVEALED if step else _MASKED for step in block.written_at]
    states[: block.given] = [_GIVEN] * block.given
    return [block.tokens, states, [block.options.sampling is not None] * len(states)]
