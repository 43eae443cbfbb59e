"""Runs recurrent layers in plain torch: a prefill in chunks, and decoding token by token.

A negative slot is padding. It is redirected to slot 0, which belongs to no request.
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
    """The buffer in which SGLang's own verify wants the state after each token of a chain."""

    states: Tensor
    """[rows, tokens, ...]"""
    rows: Tensor
    """[N]: each request's row in `states`."""


def prefill(terms: Terms, cuts: Sequence[int], start: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return a request's outputs from the first cut to the last, and its state at each cut.

    `cuts` are increasing token indices, and `start` is the state at the first. The tokens between
    two cuts are solved together, as a tree that is a chain.
    """
    outputs = []
    states = [start.float()]
    for begin, end in pairwise(cuts):
        chunk = Terms(*(x if x is None else x[begin:end] for x in terms))  # type: ignore[arg-type]
        ancestors = torch.ones(1, end - begin, end - begin)  # `solve` reads the lower triangle.
        output, trace = solve(chunk, ancestors, states[-1][None])
        outputs.append(output)
        states.append(state_after(states[-1], Trace(*(part[0] for part in trace))))
    return torch.cat(outputs), states


@kernel
def decode(
    terms: Terms, states: Tensor, slots: Tensor, intermediate: IntermediateStates | None
) -> Tensor:
    """Return the outputs of a batch in which each request has the same number of tokens.

    `states[slots]` advance. But if `intermediate` is given, it gets the state after each token, and
    `states` are not changed.
    """
    slots = slots.clamp(min=0).long()
    q, k, v, g = (x.unflatten(0, (len(slots), -1)) for x in terms[:4])
    state = states[slots].float()
    outputs = []
    for token in range(q.shape[1]):
        state *= g[:, token].exp().unsqueeze(2)
        key = k[:, token].unsqueeze(2)
        update = v[:, token].unsqueeze(3)
        if terms.beta is not None:
            beta = terms.beta.unflatten(0, (len(slots), -1))[:, token, :, None, None]
            update = beta * (update - state @ key.mT)
        state.addcmul_(update, key)
        outputs.append((state @ q[:, token].unsqueeze(3)).squeeze(3))
        if intermediate is not None:
            rows = intermediate.rows[: len(slots)]
            intermediate.states[rows, token] = state.to(intermediate.states.dtype)
    if intermediate is None:
        states[slots] = state.to(states.dtype)
    return torch.stack(outputs, dim=1).flatten(0, 1)


@kernel
def convolve(
    inputs: Tensor,
    taps: Filter,
    windows: Tensor,
    slots: Tensor,
    intermediate: IntermediateStates | None = None,
) -> Tensor:
    """Return the outputs for `inputs` [N, channels, tokens], and shift these into the windows."""
    slots = slots.clamp(min=0).long()
    window_size = windows.shape[2]
    history = torch.cat([windows[slots], inputs.to(windows.dtype)], dim=2)
    spans = history.unfold(2, window_size + 1, 1).transpose(1, 2)
    windows[slots] = history[..., -window_size:]
    if intermediate is not None:
        intermediate.states[intermediate.rows[: len(slots)], : inputs.shape[2]] = spans[..., 1:]
    return apply_filter(spans, taps).to(inputs.dtype).contiguous().mT


@kernel
def copy_slots(pools: Sequence[Tensor], sources: Tensor, targets: Tensor, is_due: Tensor) -> None:
    """Copy the slots `sources` to the slots `targets` where `is_due`, in each of `pools`.

    A pool is [layers, slots, ...]. This makes the prefix cache's copies of the running states.
    """
    targets = targets[: len(sources)]
    is_due = is_due[: len(sources)] & (targets >= 0)
    for pool in pools:
        pool[:, targets[is_due]] = pool[:, sources[is_due]]
