"""Recurrent layers in plain torch: a prefill in chunks, and decoding token by token.

A negative slot is padding. It works on slot 0, which belongs to no request.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.convolution import Filter, apply_filter
from sglang_lilicorr.kernels.launch import kernel
from sglang_lilicorr.kernels.recurrence import Terms, Trace, solve, state_after


class IntermediateStates(NamedTuple):
    """Where stock SGLang wants the state after each token of a chain."""

    states: Tensor
    """[rows, tokens, ...]"""
    rows: Tensor


def prefill(terms: Terms, cuts: Sequence[int], start: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The outputs of the tokens from the first cut to the last, and the state at each cut."""
    outputs, states = [], [start.float()]
    for begin, end in pairwise(cuts):
        chunk = Terms(*(x if x is None else x[begin:end] for x in terms))  # type: ignore[arg-type]
        output, trace = solve(chunk, torch.ones(1, end - begin, end - begin), states[-1][None])
        outputs.append(output)
        states.append(state_after(states[-1], Trace(*(part[0] for part in trace))))
    return torch.cat(outputs), states


@kernel
def decode(terms: Terms, states: Tensor, slots: Tensor, tape: IntermediateStates | None) -> Tensor:
    """The outputs of equally many tokens a request. With a `tape`, the states stay as they are."""
    slots = slots.clamp(min=0).long()
    q, k, v, g = (x.unflatten(0, (len(slots), -1)) for x in terms[:4])
    state, outputs = states[slots].float(), []
    for token in range(q.shape[1]):
        state *= g[:, token].exp().unsqueeze(2)
        key, update = k[:, token].unsqueeze(2), v[:, token].unsqueeze(3)
        if terms.beta is not None:
            beta = terms.beta.unflatten(0, (len(slots), -1))[:, token, :, None, None]
            update = beta * (update - state @ key.mT)
        state.addcmul_(update, key)
        outputs.append((state @ q[:, token].unsqueeze(3)).squeeze(3))
        if tape is not None:
            tape.states[tape.rows[: len(slots)], token] = state.to(tape.states.dtype)
    if tape is None:
        states[slots] = state.to(states.dtype)
    return torch.stack(outputs, dim=1).flatten(0, 1)


@kernel
def convolve(
    inputs: Tensor,
    taps: Filter,
    windows: Tensor,
    slots: Tensor,
    tape: IntermediateStates | None = None,
) -> Tensor:
    """The outputs for `inputs` [N, channels, tokens]. It moves `windows[slots]` along."""
    slots, held = slots.clamp(min=0).long(), windows.shape[2]
    known = torch.cat([windows[slots], inputs.to(windows.dtype)], dim=2)
    spans = known.unfold(2, held + 1, 1).transpose(1, 2)
    windows[slots] = known[..., -held:]
    if tape is not None:
        tape.states[tape.rows[: len(slots)], : inputs.shape[2]] = spans[..., 1:]
    return apply_filter(spans, taps).to(inputs.dtype).contiguous().mT


@kernel
def copy_slots(pools: Sequence[Tensor], sources: Tensor, targets: Tensor, is_due: Tensor) -> None:
    """In pools [layers, slots, ...]."""
    is_due = is_due[: len(sources)] & (targets[: len(sources)] >= 0)
    for pool in pools:
        pool[:, targets[: len(sources)][is_due]] = pool[:, sources[is_due]]
