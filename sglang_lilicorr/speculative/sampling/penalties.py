"""Penalties and `min_new_tokens`, from the answer's own tokens.

SGLang's running counts take one token a step, lag under overlap scheduling and start again after
a retraction. We keep none.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.utils import async_h2d
from torch import Tensor

from sglang_lilicorr.drafting.penalties import Rates, forbid, penalise, penalise_tree
from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.speculative.slots import Window
from sglang_lilicorr.speculative.state import DraftMemory

_NEUTRAL = [0.0, 0.0, 1.0]


def apply(logits: Tensor, reqs: list[Any], tree: Tree, window: Window, memory: DraftMemory) -> None:
    """To a step's `logits` [N, Q, V]."""
    if not any(map(_is_affected, reqs)):
        return
    starts = _sent([[len(req.origin_input_ids)] for req in reqs], logits)
    if rates := _rates(reqs, logits):
        text = memory.text(window.rows, int(window.host_lengths(0).max()))
        places = torch.arange(text.shape[1], device=text.device)
        in_answer = (places >= starts) & (places < window.lengths.unsqueeze(1))
        counts = torch.zeros_like(logits[:, 0]).scatter_add_(1, text, in_answer.to(logits.dtype))
        penalise_tree(logits, counts.unsqueeze(1), rates, tree)
    _hold_back_stops(logits, reqs, window.positions[:, :1] + tree.depths + 1 - starts)


def resume(info: Any, reqs: list[Any]) -> None:
    """Give a prefill the answers that its retracted requests have so far."""
    if any(req.output_ids and _is_affected(req) for req in reqs):
        info.acc_additive_penalties = info.acc_scaling_penalties = None
        info.penalizer_orchestrator = _Resumed(reqs)


class _Resumed:
    """The part of SGLang's orchestrator that a forward uses."""

    is_required = True

    def __init__(self, reqs: list[Any]) -> None:
        self._reqs = reqs

    def apply(self, logits: Tensor) -> None:
        logits, answers = logits.unsqueeze(1), [list(req.output_ids) for req in self._reqs]
        if rates := _rates(self._reqs, logits):
            counts = torch.zeros_like(logits)
            for row, answer in zip(counts[:, 0], answers, strict=True):
                row.index_add_(0, _sent(answer, logits), row.new_ones(len(answer)))
            penalise(logits, counts, rates)
        _hold_back_stops(logits, self._reqs, _sent([[len(one)] for one in answers], logits))


def _hold_back_stops(logits: Tensor, reqs: list[Any], answer_lengths: Tensor) -> None:
    if not any(req.sampling_params.min_new_tokens for req in reqs):
        return
    stops = [_stop_tokens(req, logits.shape[-1]) for req in reqs]
    least = [
        [req.sampling_params.min_new_tokens if ids else 0]
        for req, ids in zip(reqs, stops, strict=True)
    ]
    most = max(map(len, stops))
    padded = [((ids or [0]) * most)[:most] for ids in stops]
    forbid(logits, _sent(padded, logits), answer_lengths < _sent(least, logits))


def _stop_tokens(req: Any, vocab_size: int) -> list[int]:
    ids = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if req.tokenizer is not None:
        ids |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
    return [token for token in ids if token is not None and 0 <= token < vocab_size]


def _is_affected(req: Any) -> bool:
    return req.sampling_params.min_new_tokens > 0 or _rates_of(req) != _NEUTRAL


def _rates_of(req: Any) -> list[float]:
    return [getattr(req.sampling_params, f"{name}_penalty") for name in Rates._fields]


def _rates(reqs: list[Any], like: Tensor) -> Rates | None:
    rows = list(map(_rates_of, reqs))
    if all(row == _NEUTRAL for row in rows):
        return None
    return Rates(*_sent(rows, like, torch.float32).T[..., None, None])


def _sent(values: Sequence[Any], like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    return async_h2d(values, dtype=dtype, device=like.device)
