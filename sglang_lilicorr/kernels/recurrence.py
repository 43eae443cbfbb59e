"""Solves a linear recurrence over a tree in closed form, without a state for each node.

A head has a state S [values, keys]. Each token updates it as `S = exp(g) S + u k^T`, and outputs
`S q`. Under the delta rule, the update u is `beta (v - exp(g) S k)`; in Mamba2 it is `dt v`. If
this is unrolled along each node's ancestors, all outputs follow from the state before the tree and
one triangular solve.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.recurrence_triton import scan_tree_triton

MOST_NODES = 64
"""The widest tree. The kernel keeps Q x Q matrices in registers, and a few spill past 32 nodes."""


class RecurrenceInputs(NamedTuple):
    """What a layer has projected from each of T tokens, before any activation.

    Each field is [T, heads, ...], with any stride between tokens. Several value heads may share one
    head of the queries and keys.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    steps: Tensor
    """[T, heads, 1]: the step size dt, before its bias. KDA has one for each key channel."""
    gates: Tensor | None
    """[T, heads]: the delta rule's beta, before its sigmoid. None for Mamba2."""


class RecurrenceParams(NamedTuple):
    """The learned parameters of one layer's recurrence."""

    rates: Tensor
    """[heads]: the logarithm of the decay's rate, or Mamba2's A, which is minus the rate."""
    step_bias: Tensor
    skip: Tensor | None = None
    """[heads]: Mamba2's D."""
    floor: float | None = None
    """If set, the log-decay g is this lower bound times a sigmoid, in place of a softplus."""


class Trace(NamedTuple):
    """What a verify keeps of each node, so that the commit can rebuild the state after it.

    Each field is [..., heads, size], in float32.
    """

    keys: Tensor
    updates: Tensor
    decays: Tensor
    """The sum of g from the root to the node."""


class Terms(NamedTuple):
    """The q, k, v, g and beta of this module's formula, in float32, for each value head."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None


@kernel
def scan_tree(
    inputs: RecurrenceInputs,
    params: RecurrenceParams,
    ancestors: Tensor,
    states: Tensor,
    slots: Tensor,
    trace: Trace,
) -> Tensor:
    """Return the outputs [N * Q, heads, values] of trees that start from `states[slots]`.

    `ancestors` is [N, Q, Q], and a negative slot is padding. The states are not changed, since the
    accepted path is not known yet. Instead, the first rows of `trace` are filled for the commit.
    """
    if on_triton(ancestors):
        return scan_tree_triton(*inputs, *params, ancestors, states, slots, *trace)
    return scan_tree_torch(inputs, params, ancestors, states, slots, trace)


def scan_tree_torch(
    inputs: RecurrenceInputs,
    params: RecurrenceParams,
    ancestors: Tensor,
    states: Tensor,
    slots: Tensor,
    trace: Trace,
) -> Tensor:
    output, tree_trace = solve(terms_of(inputs, params), ancestors, states[slots.clamp(min=0)])
    # Value heads that share a key head have equal keys, so the trace keeps only one of them.
    heads_per_key = inputs.values.shape[1] // inputs.keys.shape[1]
    tree_trace = tree_trace._replace(keys=tree_trace.keys[:, :, ::heads_per_key])
    for buffer, part in zip(trace, tree_trace, strict=True):
        buffer[: len(output)] = part.flatten(0, 1)
    if params.skip is not None:
        output += params.skip.float().unsqueeze(1) * inputs.values
    return output.to(inputs.values.dtype)


def terms_of(inputs: RecurrenceInputs, params: RecurrenceParams) -> Terms:
    """Apply a layer's biases and activations to its inputs."""
    heads = inputs.values.shape[1]
    steps = inputs.steps.float() + params.step_bias.float().view(heads, -1)
    rates = params.rates.float().view(heads, 1)
    if inputs.gates is None:  # Only Mamba2 has no gates.
        q, k = (
            x.float().repeat_interleave(heads // x.shape[1], 1)
            for x in (inputs.queries, inputs.keys)
        )
        return Terms(q, k, F.softplus(steps) * inputs.values, F.softplus(steps) * rates, None)
    if params.floor is None:
        g = -rates.exp() * F.softplus(steps)
    else:
        g = params.floor * torch.sigmoid(rates.exp() * steps)
    return delta_terms(
        inputs.queries, inputs.keys, inputs.values, g, inputs.gates.float().sigmoid()
    )


def delta_terms(queries: Tensor, keys: Tensor, values: Tensor, g: Tensor, beta: Tensor) -> Terms:
    """Return the delta rule's terms: queries and keys get unit length, and queries are scaled."""
    q, k = (x.float().repeat_interleave(values.shape[1] // x.shape[1], 1) for x in (queries, keys))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return Terms(q * q.shape[-1] ** -0.5, k, values.float(), g.float(), beta.float())


def solve(terms: Terms, ancestors: Tensor, start: Tensor) -> tuple[Tensor, Trace]:
    """Return the outputs [N * Q, heads, values] and the trace [N, Q, ...], from states `start`."""
    q, k, v, g = (x.unflatten(0, ancestors.shape[:2]).transpose(1, 2) for x in terms[:4])
    is_ancestor = ancestors.tril().unsqueeze(1).float()
    start = start.float().mT
    decays = is_ancestor @ g
    # `pair_decays[i, j]` is the share of node j's update that is left at node i. It is 0 unless j
    # is i or one of its ancestors.
    log_pair_decays = (decays.unsqueeze(3) - decays.unsqueeze(2)).clamp(max=0)
    pair_decays = log_pair_decays.exp() * is_ancestor.unsqueeze(-1)

    def overlaps(x: Tensor) -> Tensor:
        """Return the dot product of each node's `x` with each ancestor's decayed key."""
        if g.shape[-1] == 1:
            return (x @ k.mT) * pair_decays.squeeze(-1)
        return (x.unsqueeze(3) * k.unsqueeze(2) * pair_decays).sum(-1)

    updates = v
    if terms.beta is not None:
        # Under the delta rule, a node's update depends on those of its ancestors. Ancestors come
        # first, so the system is lower triangular.
        beta = terms.beta.unflatten(0, ancestors.shape[:2]).mT.unsqueeze(-1)
        system = beta * overlaps(k)
        errors = beta * (v - (k * decays.exp()) @ start)
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    output = (q * decays.exp()) @ start + overlaps(q) @ updates
    trace = Trace(*(x.transpose(1, 2) for x in (k, updates, decays)))
    return output.transpose(1, 2).flatten(0, 1), trace


def state_after(start: Tensor, path: Trace) -> Tensor:
    """Return the state [..., heads, values, keys] that `start` becomes along a path from the root.

    Each field of `path` is [..., depth, heads, size].
    """
    total_decay = path.decays[..., -1:, :, :]
    keys = path.keys.repeat_interleave(start.shape[-3] // path.keys.shape[-2], -2)
    added = torch.einsum(
        "...nhv,...nhk->...hvk", path.updates, keys * (total_decay - path.decays).exp()
    )
    return start * total_decay.transpose(-3, -2).exp() + added
