"""`scan_tree` in Triton: a program solves one request's tree, for some values of one head."""

import triton
import triton.language as tl
from torch import Tensor

_KEYS = 16
"""Channels of the keys at a time."""


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """On tensor cores, as exact as float32."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def _log_decay(step: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    return -rate * _softplus(step) if FLOOR is None else FLOOR * tl.sigmoid(rate * step)


@triton.jit
def _invert(lower: tl.tensor, NODES: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, by diagonal blocks of doubling size. A series in `lower` would cancel."""
    i, j = tl.arange(0, NODES)[:, None], tl.arange(0, NODES)[None, :]
    inverse = (i == j).to(tl.float32) - tl.where((i ^ j) == 1, lower, 0.0)
    for level in range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= _dot(_dot(inverse, corners), inverse)
    return inverse


@triton.jit
def solve_nodes(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    ancestors: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    kept_keys: tl.tensor,
    kept_updates: tl.tensor,
    kept_decays: tl.tensor,
    output: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    step_stride: int,
    gate_stride: int,
    state_stride: int,
    FLOOR: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    LEVELS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    request, head, node = tl.program_id(0), tl.program_id(1), tl.arange(0, NODES)
    lane = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    token, is_real = request * WIDTH + node, node < WIDTH
    place, is_below = token * HEADS + head, node[:, None] > node[None, :]
    cells = ancestors + token[:, None] * WIDTH + node[None, :]
    is_seen = tl.load(cells, mask=is_real[:, None] & is_below, other=0) != 0
    is_seen |= node[:, None] == node[None, :]
    state = states + tl.maximum(tl.load(slots + request), 0).to(tl.int64) * state_stride
    state += (head * VALUE_DIM + lane[None, :]) * KEY_DIM
    own_queries = queries + token * query_stride + head // SHARE * KEY_DIM
    own_keys = keys + token * key_stride + head // SHARE * KEY_DIM

    rate = tl.load(rates + head).to(tl.float32)
    rate = -rate if gates is None else tl.exp(rate)
    if not BY_CHANNEL:
        step = tl.load(steps + token * step_stride + head, mask=is_real, other=0).to(tl.float32)
        step += tl.load(step_bias + head).to(tl.float32)
        decay = tl.sum(tl.where(is_seen, _log_decay(step, rate, FLOOR)[None, :], 0.0), 1)
        tl.store(kept_decays + place, decay, mask=is_real)

    query_scale, key_scale = tl.full([NODES], 1, tl.float32), tl.full([NODES], 1, tl.float32)
    if gates is not None:
        query_scale, key_scale = query_scale * 1e-6, key_scale * 1e-6
        for start in range(0, KEY_DIM, KEYS):
            channel = start + tl.arange(0, KEYS)[None, :]
            is_read = is_real[:, None] & (channel < KEY_DIM)
            q = tl.load(own_queries[:, None] + channel, mask=is_read, other=0).to(tl.float32)
            k = tl.load(own_keys[:, None] + channel, mask=is_read, other=0).to(tl.float32)
            query_scale, key_scale = query_scale + tl.sum(q * q, 1), key_scale + tl.sum(k * k, 1)
        query_scale, key_scale = 1 / tl.sqrt(query_scale * KEY_DIM), 1 / tl.sqrt(key_scale)

    # Each node's query and key, against the start state and against the other nodes' keys.
    answers, recalled = tl.zeros([NODES, VALUES], tl.float32), tl.zeros([NODES, VALUES], tl.float32)
    weights, system = tl.zeros([NODES, NODES], tl.float32), tl.zeros([NODES, NODES], tl.float32)
    for start in range(0, KEY_DIM, KEYS):
        row = start + tl.arange(0, KEYS)
        channel = row[None, :]
        is_read = is_real[:, None] & (channel < KEY_DIM)
        q = tl.load(own_queries[:, None] + channel, mask=is_read, other=0) * query_scale[:, None]
        k = tl.load(own_keys[:, None] + channel, mask=is_read, other=0) * key_scale[:, None]
        is_first = (head % SHARE == 0) & (tl.program_id(2) == 0)
        tl.store(kept_keys + (place // SHARE)[:, None] * KEY_DIM + channel, k, is_read & is_first)
        if BY_CHANNEL:
            own_steps = steps + token[:, None] * step_stride + head * KEY_DIM + channel
            each = tl.load(own_steps, mask=is_read, other=0).to(tl.float32)
            each += tl.load(step_bias + head * KEY_DIM + channel, mask=channel < KEY_DIM, other=0)
            decays = _dot(is_seen.to(tl.float32), _log_decay(each, rate, FLOOR))
            tl.store(kept_decays + place[:, None] * KEY_DIM + channel, decays, mask=is_read)
            q, k = q * tl.exp(decays), k * tl.exp(decays)
        else:
            weights += _dot(q, tl.trans(k))
            if gates is not None:
                system += _dot(k, tl.trans(k))
        is_held = (row[:, None] < KEY_DIM) & (lane[None, :] < VALUE_DIM)
        held = tl.load(state + row[:, None], mask=is_held, other=0).to(tl.float32)
        answers += _dot(q, held)
        if gates is not None:
            recalled += _dot(k, held)

    if BY_CHANNEL:  # The decay between two nodes is no product of two factors that both fit.
        tl.debug_barrier()
        for one in range(KEY_DIM):
            its_q = tl.load(own_queries + one, mask=is_real, other=0) * query_scale
            its_k = tl.load(own_keys + one, mask=is_real, other=0) * key_scale
            its = tl.load(kept_decays + place * KEY_DIM + one, mask=is_real, other=0)
            faded = tl.exp(tl.minimum(its[:, None] - its[None, :], 0.0)) * its_k[None, :]
            weights += its_q[:, None] * faded
            system += its_k[:, None] * faded
    else:
        between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))
        weights, system = weights * between, system * between
        answers, recalled = answers * tl.exp(decay)[:, None], recalled * tl.exp(decay)[:, None]

    is_output = is_real[:, None] & (lane[None, :] < VALUE_DIM)
    cells = values + token[:, None] * value_stride + head * VALUE_DIM + lane[None, :]
    v = tl.load(cells, mask=is_output, other=0).to(tl.float32)
    if gates is None:
        updates = v * _softplus(step)[:, None]
        answers += v * tl.load(skip + head).to(tl.float32)
    else:
        gate = tl.load(gates + token * gate_stride + head, mask=is_real, other=0).to(tl.float32)
        beta = tl.sigmoid(gate)[:, None]
        inverse = _invert(tl.where(is_seen & is_below, beta * system, 0.0), NODES, LEVELS)
        updates = _dot(inverse, beta * (v - recalled))
    answers += _dot(tl.where(is_seen, weights, 0.0), updates)
    cells = place[:, None] * VALUE_DIM + lane[None, :]
    tl.store(kept_updates + cells, updates, mask=is_output)
    tl.store(output + cells, answers, mask=is_output)


def scan_tree_triton(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    gates: Tensor | None,
    rates: Tensor,
    step_bias: Tensor,
    skip: Tensor | None,
    floor: float | None,
    ancestors: Tensor,
    states: Tensor,
    slots: Tensor,
    *trace: Tensor,
) -> Tensor:
    (requests, width, _), (_, heads, value_dim) = ancestors.shape, values.shape
    nodes = max(16, triton.next_power_of_2(width))
    lanes = max(16, min(2048 // nodes, 64, triton.next_power_of_2(value_dim)))
    output = values.new_empty(values.shape)
    solve_nodes[requests, heads, triton.cdiv(value_dim, lanes)](
        *(queries, keys, values, steps, gates, rates, step_bias, skip),
        *(ancestors, states, slots, *trace, output),
        *(0 if x is None else x.stride(0) for x in (queries, keys, values, steps, gates, states)),
        *(floor, steps.shape[2] > 1, heads, heads // keys.shape[1], keys.shape[2], value_dim),
        *(width, nodes, nodes.bit_length() - 1, _KEYS, lanes),
        num_warps=4 if nodes == 16 else 8,
        maxnreg=255,
        num_stages=1,
    )
    return output
