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
from sglang_lilicorr.hf_target.model import Target

_SCREENED_BLOCKS, _FINALISTS, _ROUNDS = 40, 5, 3
_LEAST_SIGMAS = 3.5
_SLOTS = 3
"""Nearly all that a fault costs shows in the first few."""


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

    before, every = attempt(), blocks // _SCREENED_BLOCKS + 1
    for _ in range(_ROUNDS):
        settled, now = {repair.key for repair in found}, attempt(every=every)
        screened = [
            (repair, attempt(repair, every=every))
            for repair in repairs_of(repaired(fitted, found).config, target, texts[0])
            if repair.key not in settled
        ]
        trials = [(repair, attempt(repair)) for repair in _finalists(screened, now)]
        if not (better := [pair for pair in trials if _is_better(pair[1], before)]):
            break
        # The screening is too coarse to choose among the values of one key that all help.
        key, tried = max(better, key=_fit)[0].key, [repair for repair, _ in trials]
        rivals = [r for r, trial in screened if r.key == key and _sigmas(trial, now) > 1]
        more = [(one, attempt(one)) for one in rivals[:_FINALISTS] if one not in tried]
        repair, before = max(better + [x for x in more if _is_better(x[1], before)], key=_fit)
        found.append(repair)
    return found


def _trial(drafter: OfflineDrafter, texts: Sequence[Text], every: int) -> Trial:
    runs, fits, config = [], [], drafter.config
    slots = min(_SLOTS, config.block_size - 1)
    for text in texts:
        drafts = drafter.draft(text, every, slots)
        runs.append(accepted(text, drafts, 2 * slots + 2, config.topk))
        weights = 0.6 ** torch.arange(slots, device=drafts.truth.device)
        fits.append((drafts.log_probs * weights).sum(1))
    return Trial(torch.cat(runs).float(), torch.cat(fits))


def _finalists(screened: list[tuple[Repair, Trial]], now: Trial) -> list[Repair]:
    """The best few that are not clearly worse, and at most two of a kind."""
    chosen: list[Repair] = []
    for repair, trial in sorted(screened, key=_fit, reverse=True):
        if _sigmas(trial, now) > -1 and sum(one.key == repair.key for one in chosen) < 2:
            chosen.append(repair)
    return chosen[:_FINALISTS]


def _fit(pair: tuple[Repair, Trial]) -> float:
    return pair[1].fit.mean().item()


def _is_better(after: Trial, before: Trial) -> bool:
    return _sigmas(after, before) > _LEAST_SIGMAS and bool(after.runs.mean() > before.runs.mean())


def _sigmas(after: Trial, before: Trial) -> float:
    gain = after.fit - before.fit
    return (gain.mean() / gain.std() * len(gain) ** 0.5).nan_to_num().item()
