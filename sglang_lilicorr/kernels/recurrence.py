"""A linear recurrence over a tree, in closed form, with no state for each node.

A head's state S [values, keys] takes a token as `S = exp(g) S + u k^T`, and answers `S q`. Under
the delta rule u is `beta (v - exp(g) S k)`; in Mamba2 it is `dt v`. Unrolled along each node's
ancestors, all outputs follow from the state before the tree and one triangular solve.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.recurrence_triton import scan_tree_triton

MOST_NODES = 64
"""The kernel holds a tree's Q x Q matrices in registers. Past 32 nodes, a few spill."""


class RecurrenceInputs(NamedTuple):
    """Each [T, heads, ...], with any stride between tokens. Value heads may share keys."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    steps: Tensor
    """[T, heads, 1], or a step for each channel of the keys (KDA), before its bias."""
    gates: Tensor | None
    """[T, heads]: the delta rule's beta, before its sigmoid. None for Mamba2."""


class RecurrenceParams(NamedTuple):
    """A layer's own parameters."""

    rates: Tensor
    """[heads]: the logarithm of the decay's rate, or Mamba2's A, which is minus the rate."""
    step_bias: Tensor
    skip: Tensor | None = None
    """[heads]: Mamba2's D."""
    floor: float | None = None
    """If set, a token's log-decay is this times a sigmoid, not a softplus."""


class Trace(NamedTuple):
    """What rebuilds the state after any node. Each is [..., heads, size], in float32."""

    keys: Tensor
    updates: Tensor
    decays: Tensor
    """The sum of g from the root to the node."""


class Terms(NamedTuple):
    """The recurrence's own q, k, v, g and beta, in float32, for each value head."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None


@kernel
def scan_tree(
    tokens: RecurrenceInputs,
    rule: RecurrenceParams,
    ancestors: Tensor,
    states: Tensor,
    slots: Tensor,
    trace: Trace,
) -> Tensor:
    """The outputs [N * Q, heads, values] of trees that start from `states[slots]`.

    `ancestors` is [N, Q, Q]. A negative slot is padding. The states stay as they are, and the first
    rows of `trace` are filled.
    """
    if on_triton(ancestors):
        return scan_tree_triton(*tokens, *rule, ancestors, states, slots, *trace)
    return scan_tree_torch(tokens, rule, ancestors, states, slots, trace)


def scan_tree_torch(
    tokens: RecurrenceInputs,
    rule: RecurrenceParams,
    ancestors: Tensor,
    states: Tensor,
    slots: Tensor,
    trace: Trace,
) -> Tensor:
    output, own = solve(terms_of(tokens, rule), ancestors, states[slots.clamp(min=0)])
    share = tokens.values.shape[1] // tokens.keys.shape[1]
    for buffer, part in zip(trace, own._replace(keys=own.keys[:, :, ::share]), strict=True):
        buffer[: len(output)] = part.flatten(0, 1)
    if rule.skip is not None:
        output += rule.skip.float().unsqueeze(1) * tokens.values
    return output.to(tokens.values.dtype)


def terms_of(tokens: RecurrenceInputs, rule: RecurrenceParams) -> Terms:
    heads = tokens.values.shape[1]
    steps = tokens.steps.float() + rule.step_bias.float().view(heads, -1)
    rates = rule.rates.float().view(heads, 1)
    if tokens.gates is None:
        q, k = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in tokens[:2])
        return Terms(q, k, F.softplus(steps) * tokens.values, F.softplus(steps) * rates, None)
    if rule.floor is None:
        g = -rates.exp() * F.softplus(steps)
    else:
        g = rule.floor * torch.sigmoid(rates.exp() * steps)
    return delta_terms(*tokens[:3], g, tokens.gates.float().sigmoid())


def delta_terms(queries: Tensor, keys: Tensor, values: Tensor, g: Tensor, beta: Tensor) -> Terms:
    q, k = (x.float().repeat_interleave(values.shape[1] // x.shape[1], 1) for x in (queries, keys))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return Terms(q * q.shape[-1] ** -0.5, k, values.float(), g.float(), beta.float())


def solve(terms: Terms, ancestors: Tensor, start: Tensor) -> tuple[Tensor, Trace]:
    """The outputs [N * Q, heads, values] and the trace [N, Q, ...], from states `start`."""
    q, k, v, g = (x.unflatten(0, ancestors.shape[:2]).transpose(1, 2) for x in terms[:4])
    seen, start = ancestors.tril().unsqueeze(1).float(), start.float().mT
    decays = seen @ g
    between = (decays.unsqueeze(3) - decays.unsqueeze(2)).clamp(max=0).exp() * seen.unsqueeze(-1)

    def overlaps(x: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return (x @ k.mT) * between.squeeze(-1)
        return (x.unsqueeze(3) * k.unsqueeze(2) * between).sum(-1)

    updates = v
    if terms.beta is not None:
        beta = terms.beta.unflatten(0, ancestors.shape[:2]).mT.unsqueeze(-1)
        system, errors = beta * overlaps(k), beta * (v - (k * decays.exp()) @ start)
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    output = (q * decays.exp()) @ start + overlaps(q) @ updates
    trace = Trace(*(x.transpose(1, 2) for x in (k, updates, decays)))
    return output.transpose(1, 2).flatten(0, 1), trace


def state_after(start: Tensor, path: Trace) -> Tensor:
    """[..., heads, values, keys], after the nodes of `path` [..., depth, heads, size] in turn."""
    last = path.decays[..., -1:, :, :]
    keys = path.keys.repeat_interleave(start.shape[-3] // path.keys.shape[-2], -2)
    added = torch.einsum("...nhv,...nhk->...hvk", path.updates, keys * (last - path.decays).exp())
    return start * last.transpose(-3, -2).exp() + added
