"""From a lattice's probabilities to the chances that the target draws each candidate.

Each row of the lattice becomes a softmax over its candidates and one more category, "none of
them". The scores are linear in a few features, whose weights are linear in the temperature. They
start as the lattice itself with the target's noise added, and verifies then label the rows.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.tree.lattice import Lattice

HOTTEST = 1.25
"""Higher temperatures count as this one."""
_SOFTER = 1 / 1.3
_FIRST_WEIGHTS = {  # Greedy, and the change for each unit of temperature.
    "a drafted token's log-probability": (1.0, _SOFTER - 1),
    "a found token's": (1.0, _SOFTER - 1),
    "that of none": (1.0, _SOFTER - 1),
    "drafted": (0.0, 0.0),
    "drafted, by the log of its depth": (0.0, 0.0),
    "found": (0.0, 0.0),
    "found, past the block": (0.0, 0.0),
    "found, by the log of the match's length": (0.0, 0.0),
    "the noise": (0.0, _SOFTER),
}
_LEAST_LOG = -30.0
_HALF_LIFE = 1000
"""In drafts."""
_STIFFNESS, _LONGEST_STEP = 10.0, 0.5


class Edges(NamedTuple):
    """A lattice with all that its calibration reads."""

    tokens: Tensor
    log_probs: Tensor
    noise: Tensor
    """[N, S, K]"""
    request_features: Tensor
    """[N, 2]: the temperature, 0 if greedy, and the length of lookup's match."""


class Calibration:
    def __init__(self, slots: int, reach: int, topk: int, has_lookup: bool) -> None:
        """The drafter fills `slots` of the lattice's `reach`, with `topk` candidates each."""
        kinds = F.one_hot(torch.tensor([0] * topk + [1] * has_lookup + [2]), 3).float()
        drafted, self._is_found, _ = kinds.unbind(1)
        slot = self._slot = torch.arange(reach).unsqueeze(1)
        fixed = drafted, drafted * slot.log1p(), self._is_found, self._is_found * (slot >= slots)
        self._fixed = F.pad(torch.stack(torch.broadcast_tensors(*fixed), -1), (3, 0))
        self._by_log, self._topk = F.pad(kinds, (0, len(_FIRST_WEIGHTS) - 3)), topk
        self.weights = torch.tensor([*_FIRST_WEIGHTS.values()]).T.contiguous()
        self._floor = _STIFFNESS * torch.eye(self.weights.numel())
        self._curvature = torch.zeros_like(self._floor)

    def apply(self, edges: Edges) -> Lattice:
        weights = self.weights[0] + edges.request_features[:, :1] * self.weights[1]
        slopes = (self._by_log * weights.unsqueeze(1)).sum(-1)
        offsets = (self._others(edges) * weights[:, None, None]).sum(-1)
        logs, is_barred = _with_none(edges.log_probs)
        scores = torch.addcmul(offsets.unsqueeze(2), logs, slopes[:, None, None])
        log_probs = scores.masked_fill_(is_barred, -torch.inf).log_softmax(-1)
        return Lattice(edges.tokens, log_probs[..., :-1])

    def learn(self, edges: Edges, drawn: Tensor, lengths: Tensor) -> None:
        """One Newton step. The target drew `drawn` [N, S] at the first `lengths` slots."""
        rows, labels, is_reached = self._label(edges, drawn, lengths)
        logs, is_barred = _with_none(rows)
        features = logs.unsqueeze(-1) * self._by_log + self._others(edges)
        features = torch.cat(
            [features, features * edges.request_features[:, 0, None, None, None]], -1
        )
        scores = (features @ self.weights.flatten()).masked_fill_(is_barred, -torch.inf)
        probs = scores.softmax(-1).unsqueeze(-1)
        centred = (features - (probs * features).sum(2, True)) * is_reached[..., None, None]
        gradient = centred.take_along_dim(labels[..., None, None], 2).sum((0, 1, 2))
        self._curvature *= 0.5 ** (len(drawn) / _HALF_LIFE)
        self._curvature += (probs * centred).flatten(0, 2).T @ centred.flatten(0, 2)
        step = torch.linalg.solve_ex(self._curvature + self._floor, gradient).result
        step = step / (step.abs().max() / _LONGEST_STEP).clamp(min=1)
        self.weights += step.nan_to_num(0.0).view_as(self.weights)

    def _others(self, edges: Edges) -> Tensor:
        """[N, S, K + 1, features]: those that are the same in all rows of a slot."""
        matched = (edges.request_features[:, 1, None, None] + self._slot).clamp(
            min=1
        ).log() * self._is_found
        own = torch.stack([matched, F.pad(edges.noise, (0, 1))], -1)
        return torch.cat([self._fixed.expand(len(own), -1, -1, -1), own], -1)

    def _label(self, edges: Edges, drawn: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        """At each slot: the row of the path, the category drawn, and if the path got there."""
        columns, is_drawn = edges.tokens.shape[2], edges.tokens == drawn.unsqueeze(2)
        ranks = F.pad(is_drawn[..., : self._topk], (0, columns + 1 - self._topk))
        if columns > self._topk:  # Only found tokens lead to a found token.
            is_found = is_drawn[..., -1].cumprod(1) * (edges.request_features[:, 1:] > 0)
            ranks = ranks + F.pad(2 * is_found.unsqueeze(2), (self._topk, 1))
        best, labels = ranks.long().max(2)
        labels = labels.where(best > 0, columns)
        before = F.pad(labels[:, :-1], (1, 0)).clamp(max=columns - 1)
        rows = edges.log_probs.take_along_dim(before[..., None, None], 2)[:, :, 0]
        is_barred = F.pad(rows.isneginf(), (0, 1)).gather(2, labels.unsqueeze(2))[..., 0]
        return rows, labels.masked_fill(is_barred, columns), lengths[:, None] > self._slot.T


def _with_none(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Finite log-probabilities with the last category's, and which candidates are barred."""
    logs = log_probs.nan_to_num(nan=_LEAST_LOG).clamp(_LEAST_LOG, 0.0)
    rest = (1 - logs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([logs, rest], -1), F.pad(log_probs.isneginf(), (0, 1))
