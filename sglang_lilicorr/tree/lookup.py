"""Continuations found in a request's own context, grafted into its lattice."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.drafting_native import find_native, graft_native
from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.lookup_triton import UNLIKELY, find_triton, graft_triton
from sglang_lilicorr.kernels.native import on_native
from sglang_lilicorr.tree.lattice import Lattice

LONGEST_MATCH = 16


class Trust(NamedTuple):
    """The log-odds that a found token is right, if those before it were: a weight a feature."""

    bias: float
    log_length: float
    """The tokens matched so far, the found ones included."""
    log_agreement: float
    """The lattice's own probability of the token."""
    log_doubt: float
    """The lattice's probability of any other."""
    past_the_block: float


TRUST = Trust(-0.88, 1.42, 0.27, -0.82, -0.88)
"""Fitted by benchmarks/calibrate_lookup.py, on GSM8K's training split and Self-Instruct."""


class Match(NamedTuple):
    tokens: Tensor
    """[N, reach]: what followed the match. At the text's end it starts over, as a loop does."""
    lengths: Tensor
    """[N]: the tokens that match, the bonus token included; 0 if the bonus token is new."""


@kernel
def find(
    slot_tokens: Tensor, slot_table: Tensor, rows: Tensor, lengths: Tensor, reach: int
) -> Match:
    """The latest of the longest earlier occurrences of each request's suffix.

    Request i has the token `slot_tokens[slot_table[rows[i], p]]` at position p, and its bonus
    token at position `lengths[i]`.
    """
    if on_triton(rows):
        return Match(*find_triton(slot_tokens, slot_table, rows, lengths, reach, LONGEST_MATCH))
    if on_native(rows):
        return Match(*find_native(slot_tokens, slot_table, rows, lengths, reach, LONGEST_MATCH))
    return find_torch(slot_tokens, slot_table[:, : int(lengths.max()) + 2], rows, lengths, reach)


def find_torch(
    slot_tokens: Tensor, slot_table: Tensor, rows: Tensor, lengths: Tensor, reach: int
) -> Match:
    text, bonus_tokens = slot_tokens[slot_table[rows]], lengths.unsqueeze(1)
    places = torch.arange(text.shape[1], device=text.device)
    # windows[n, p] holds the tokens up to position p, the last one first.
    windows = F.pad(text, (LONGEST_MATCH - 1, 0), value=-1).unfold(1, LONGEST_MATCH, 1).flip(-1)
    suffix = windows.gather(1, bonus_tokens.unsqueeze(-1).expand(-1, -1, LONGEST_MATCH))
    matched = (windows == suffix).cumprod(-1, dtype=torch.uint8).sum(-1)
    best = torch.where(places < bonus_tokens, matched * len(places) + places, 0).amax(
        1, keepdim=True
    )
    end = best % len(places)
    steps = torch.arange(reach, device=text.device) % (bonus_tokens - end).clamp(min=1)
    return Match(text.gather(1, end + 1 + steps), best[:, 0] // len(places))


@kernel
def graft(lattice: Lattice, match: Match) -> Lattice:
    """A lattice as deep as the match reaches, with the found token as one more candidate a slot.

    Only the bonus token and the previous found token lead to that candidate. There it takes its
    trust as its probability, the drafter's equal candidate is barred, and others share the rest.
    """
    if on_triton(lattice.tokens):
        return Lattice(*graft_triton(lattice, match, TRUST))
    if on_native(lattice.tokens):
        return Lattice(*graft_native(lattice, match, TRUST))
    return graft_torch(lattice, match)


def graft_torch(lattice: Lattice, match: Match) -> Lattice:
    slots, reach = lattice.tokens.shape[1], match.tokens.shape[1]
    probs, same = probs_along_match(lattice, match)
    agreement = (probs * same).sum(-1, keepdim=True).clamp(max=1.0)
    weighed = [w * x for w, x in zip(TRUST, features(agreement, match, slots), strict=True)]
    odds = torch.stack(weighed).sum(0)
    is_found = (match.lengths > 0)[:, None, None]
    trust = torch.sigmoid(odds) * is_found
    probs = torch.cat([probs * (1 - trust) / (1 - agreement).clamp(min=1e-4), trust], dim=-1)
    is_drafted = torch.arange(reach, device=same.device)[:, None] < slots
    is_open = torch.cat([is_drafted & ~same, is_found.expand_as(trust)], dim=-1)
    row = torch.where(is_open, probs.clamp(min=1e-37).log(), -torch.inf)

    steps = F.pad(_steps(lattice), (0, 1, 0, 1, 0, reach - slots), value=-torch.inf)
    steps[:, :, -1] = row
    steps[:, 0] = row[:, :1]
    tokens = F.pad(lattice.tokens, (0, 0, 0, reach - slots))
    return Lattice(torch.cat([tokens, match.tokens.unsqueeze(-1)], dim=-1), steps)


def probs_along_match(lattice: Lattice, match: Match) -> tuple[Tensor, Tensor]:
    """Along the found path, the candidates' probabilities [N, reach, K] and which is its token.

    After a found token that is no candidate, the drafter's opinion is the mean of its rows.
    """
    slots, reach = lattice.tokens.shape[1], match.tokens.shape[1]
    same = lattice.tokens == match.tokens[:, :slots, None]
    came_from = F.pad(same[:, :-1], (0, 0, 1, 0))
    shares = (came_from | ~came_from.any(-1, keepdim=True)).float().unsqueeze(-1)
    probs = (shares * _steps(lattice).exp()).sum(2) / shares.sum(2)
    same = same & (match.lengths > 0)[:, None, None]
    return F.pad(probs, (0, 0, 0, reach - slots)), F.pad(same, (0, 0, 0, reach - slots))


def features(agreement: Tensor, match: Match, slots: int) -> tuple[Tensor, ...]:
    """What `Trust` weighs, each [N, reach, 1]."""
    slot = torch.arange(agreement.shape[1], device=agreement.device)[:, None]
    return torch.broadcast_tensors(
        torch.ones_like(agreement),
        (match.lengths[:, None, None] + slot).clamp(min=1).log(),
        (agreement + 0.01).log() * (slot < slots),
        (1.01 - agreement).log() * (slot < slots),
        (slot >= slots).float(),
    )


def _steps(lattice: Lattice) -> Tensor:
    return lattice.log_probs.nan_to_num(nan=UNLIKELY).clamp(min=UNLIKELY)
