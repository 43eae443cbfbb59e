"""Penalties and `min_new_tokens`, from the answer's own tokens.

SGLang's running counts take one token a step, lag under overlap scheduling and start again after
a retraction. We keep none.
"""

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Request, VerifySlots
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.speculative.sampling.node_penalties import (
    Rates,
    forbid,
    penalise,
    penalise_tree,
)
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.tree.growth import Tree

_NEUTRAL = [0.0, 0.0, 1.0]


def apply(
    logits: Tensor, reqs: list[Request], tree: Tree, slots: VerifySlots, state: DraftState
) -> None:
    """To a step's `logits` [N, Q, V]."""
    if not any(map(is_affected, reqs)):
        return
    starts = upload([[len(req.origin_input_ids)] for req in reqs], logits.device)
    if rates := _rates(reqs, logits):
        text = state.text(slots.rows, int(slots.host_lengths.max()))
        places = torch.arange(text.shape[1], device=text.device)
        in_answer = (places >= starts) & (places < slots.lengths.unsqueeze(1))
        counts = torch.zeros_like(logits[:, 0]).scatter_add_(1, text, in_answer.to(logits.dtype))
        penalise_tree(logits, counts.unsqueeze(1), rates, tree)
    _hold_back_stops(logits, reqs, slots.positions[:, :1] + tree.depths + 1 - starts)


def apply_to_prefill(logits: Tensor, reqs: list[Request]) -> None:
    """To `logits` [N, V], of which some follow the answer that a retracted request has so far."""
    logits, answers = logits.unsqueeze(1), [list(req.output_ids) for req in reqs]
    if rates := _rates(reqs, logits):
        counts = torch.zeros_like(logits)
        for row, answer in zip(counts[:, 0], answers, strict=True):
            row.index_add_(0, upload(answer, logits.device), row.new_ones(len(answer)))
        penalise(logits, counts, rates)
    _hold_back_stops(logits, reqs, upload([[len(one)] for one in answers], logits.device))


def _hold_back_stops(logits: Tensor, reqs: list[Request], answer_lengths: Tensor) -> None:
    if not any(req.sampling_params.min_new_tokens for req in reqs):
        return
    stops = [_stop_tokens(req, logits.shape[-1]) for req in reqs]
    least = [
        [req.sampling_params.min_new_tokens if ids else 0]
        for req, ids in zip(reqs, stops, strict=True)
    ]
    most = max(map(len, stops))
    padded = [((ids or [0]) * most)[:most] for ids in stops]
    forbid(logits, upload(padded, logits.device), answer_lengths < upload(least, logits.device))


def _stop_tokens(req: Request, vocab_size: int) -> list[int]:
    ids: set[int | None] = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if req.tokenizer is not None:
        ids |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
    return [token for token in ids if token is not None and 0 <= token < vocab_size]


def is_affected(req: Request) -> bool:
    return req.sampling_params.min_new_tokens > 0 or _rates_of(req) != _NEUTRAL


def _rates_of(req: Request) -> list[float]:
    params = req.sampling_params
    return [params.frequency_penalty, params.presence_penalty, params.repetition_penalty]


def _rates(reqs: list[Request], like: Tensor) -> Rates | None:
    rows = list(map(_rates_of, reqs))
    if all(row == _NEUTRAL for row in rows):
        return None
    return Rates(*upload(rows, like.device, torch.float32).T[..., None, None])
