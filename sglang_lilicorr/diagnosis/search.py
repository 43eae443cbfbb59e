"""Which repairs raise acceptance by more than chance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.rotation import Fitted
from sglang_lilicorr.diagnosis.acceptance import accepted
from sglang_lilicorr.diagnosis.offline import OfflineDrafter
from sglang_lilicorr.diagnosis.repairs import Repair, repairs_of
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.training.target import Target

_SCREENED_BLOCKS, _FINALISTS, _ROUNDS = 40, 3, 3
_LEAST_SIGMAS, _LEAST_GAIN = 3.5, 1.01


class Trial(NamedTuple):
    """A value for each block."""

    runs: Tensor
    """The tokens that a tree would accept."""
    fit: Tensor
    """The log-probability of the true tokens, weighted to the first slots. It is less noisy."""


def repaired(fitted: Fitted, repairs: Sequence[Repair]) -> Fitted:
    changes = {repair.key: repair.value for repair in repairs}
    return fitted._replace(config=replace(fitted.config, **changes))


def find_repairs(fitted: Fitted, target: Target, texts: Sequence[Text]) -> list[Repair]:
    """One at a time, since a first fault can hide a second."""
    found: list[Repair] = []
    blocks = sum(len(text.tokens) - 1 - text.start for text in texts)

    def attempt(*more: Repair, every: int = 1) -> Trial:
        return _trial(OfflineDrafter(repaired(fitted, [*found, *more]), target), texts, every)

    before = attempt()
    for _ in range(_ROUNDS):
        settled, every = {repair.key for repair in found}, blocks // _SCREENED_BLOCKS + 1
        best: dict[str, tuple[float, Repair]] = {}
        for repair in repairs_of(repaired(fitted, found).config, target, texts[0]):
            if repair.key not in settled:
                entry = attempt(repair, every=every).fit.mean().item(), repair
                best[repair.key] = max(best.get(repair.key, entry), entry, key=lambda x: x[0])
        finalists = sorted(best.values(), key=lambda x: -x[0])[:_FINALISTS]
        trials = [(repair, attempt(repair)) for _, repair in finalists]
        if not (better := [pair for pair in trials if _is_better(pair[1], before)]):
            break
        repair, before = max(better, key=lambda pair: pair[1].fit.mean().item())
        found.append(repair)
    return found


def _trial(drafter: OfflineDrafter, texts: Sequence[Text], every: int) -> Trial:
    runs, fits, config = [], [], drafter.config
    slots = config.block_size - 1  # Those that every repair has.
    for text in texts:
        drafts = drafter.draft(text, every)
        runs.append(accepted(text, drafts, 2 * config.block_size, config.topk))
        weights = 0.6 ** torch.arange(slots, device=drafts.truth.device)
        fits.append((drafts.log_probs[:, :slots] * weights).sum(1))
    return Trial(torch.cat(runs).float(), torch.cat(fits))


def _is_better(after: Trial, before: Trial) -> bool:
    gain = after.fit - before.fit
    is_real = gain.mean() > _LEAST_SIGMAS * gain.std() / len(gain) ** 0.5
    return bool(is_real and after.runs.mean() > _LEAST_GAIN * before.runs.mean())
