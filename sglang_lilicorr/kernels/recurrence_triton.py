"""Implements `scan_tree` in Triton. A program takes one request, one head and a tile of values."""

import triton
import triton.language as tl
from torch import Tensor

_KEYS = 16
"""How many channels of the keys a program loads at a time."""


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply on tensor cores. Three TF32 products give about the precision of float32."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def _log_decay(step: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    return -rate * _softplus(step) if FLOOR is None else FLOOR * tl.sigmoid(rate * step)


@triton.jit
def _invert(lower: tl.tensor, NODES: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Return the inverse of I + `lower`, for a strictly lower triangular matrix.

    It is built from diagonal blocks of doubling size. A power series in `lower` would lose
    precision, because its terms cancel.
    """
    i = tl.arange(0, NODES)[:, None]
    j = tl.arange(0, NODES)[None, :]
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
    trace_keys: tl.tensor,
    trace_updates: tl.tensor,
    trace_decays: tl.tensor,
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
    """Compute the outputs and the trace of one tree, as `recurrence.solve` does in torch.

    `gates` is None for Mamba2. SHARE value heads share one key head. BY_CHANNEL says that each
    channel of the keys has its own decay, as in KDA.
    """
    request = tl.program_id(0)
    head = tl.program_id(1)
    node = tl.arange(0, NODES)
    lane = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    token = request * WIDTH + node
    is_real = node < WIDTH
    head_index = token * HEADS + head
    is_below = node[:, None] > node[None, :]
    pointers = ancestors + token[:, None] * WIDTH + node[None, :]
    is_seen = tl.load(pointers, mask=is_real[:, None] & is_below, other=0) != 0
    is_seen |= node[:, None] == node[None, :]
    state = states + tl.maximum(tl.load(slots + request), 0).to(tl.int64) * state_stride
    state += (head * VALUE_DIM + lane[None, :]) * KEY_DIM
    query_rows = queries + token * query_stride + head // SHARE * KEY_DIM
    key_rows = keys + token * key_stride + head // SHARE * KEY_DIM

    rate = tl.load(rates + head).to(tl.float32)
    rate = -rate if gates is None else tl.exp(rate)
    if not BY_CHANNEL:
        step = tl.load(steps + token * step_stride + head, mask=is_real, other=0).to(tl.float32)
        step += tl.load(step_bias + head).to(tl.float32)
        decay = tl.sum(tl.where(is_seen, _log_decay(step, rate, FLOOR)[None, :], 0.0), 1)
        tl.store(trace_decays + head_index, decay, mask=is_real)

    query_scale = tl.full([NODES], 1, tl.float32)
    key_scale = tl.full([NODES], 1, tl.float32)
    if gates is not None:
        # The delta rule normalises queries and keys to unit length, with an epsilon of 1e-6.
        query_scale = query_scale * 1e-6
        key_scale = key_scale * 1e-6
        for start in range(0, KEY_DIM, KEYS):
            channel = start + tl.arange(0, KEYS)[None, :]
            is_read = is_real[:, None] & (channel < KEY_DIM)
            q = tl.load(query_rows[:, None] + channel, mask=is_read, other=0).to(tl.float32)
            k = tl.load(key_rows[:, None] + channel, mask=is_read, other=0).to(tl.float32)
            query_scale = query_scale + tl.sum(q * q, 1)
            key_scale = key_scale + tl.sum(k * k, 1)
        query_scale = 1 / tl.sqrt(query_scale * KEY_DIM)
        key_scale = 1 / tl.sqrt(key_scale)

    # Multiply each node's query and key with the start state, which gives `outputs` and `recalled`,
    # and with the other nodes' keys, which gives `weights` and `system`.
    outputs = tl.zeros([NODES, VALUES], tl.float32)
    recalled = tl.zeros([NODES, VALUES], tl.float32)
    weights = tl.zeros([NODES, NODES], tl.float32)
    system = tl.zeros([NODES, NODES], tl.float32)
    for start in range(0, KEY_DIM, KEYS):
        row = start + tl.arange(0, KEYS)
        channel = row[None, :]
        is_read = is_real[:, None] & (channel < KEY_DIM)
        q = tl.load(query_rows[:, None] + channel, mask=is_read, other=0) * query_scale[:, None]
        k = tl.load(key_rows[:, None] + channel, mask=is_read, other=0) * key_scale[:, None]
        is_first = (head % SHARE == 0) & (tl.program_id(2) == 0)
        tl.store(
            trace_keys + (head_index // SHARE)[:, None] * KEY_DIM + channel, k, is_read & is_first
        )
        if BY_CHANNEL:
            step_pointers = steps + token[:, None] * step_stride + head * KEY_DIM + channel
            channel_steps = tl.load(step_pointers, mask=is_read, other=0).to(tl.float32)
            channel_steps += tl.load(
                step_bias + head * KEY_DIM + channel, mask=channel < KEY_DIM, other=0
            )
            decays = _dot(is_seen.to(tl.float32), _log_decay(channel_steps, rate, FLOOR))
            tl.store(trace_decays + head_index[:, None] * KEY_DIM + channel, decays, mask=is_read)
            q = q * tl.exp(decays)
            k = k * tl.exp(decays)
        else:
            weights += _dot(q, tl.trans(k))
            if gates is not None:
                system += _dot(k, tl.trans(k))
        is_in_state = (row[:, None] < KEY_DIM) & (lane[None, :] < VALUE_DIM)
        start_state = tl.load(state + row[:, None], mask=is_in_state, other=0).to(tl.float32)
        outputs += _dot(q, start_state)
        if gates is not None:
            recalled += _dot(k, start_state)

    if BY_CHANNEL:
        # The decay between nodes i and j is exp(d_i - d_j). Split into exp(d_i) * exp(-d_j) for a
        # matrix product it could overflow, so the channels are added up one by one.
        tl.debug_barrier()
        for column in range(KEY_DIM):
            q_column = tl.load(query_rows + column, mask=is_real, other=0) * query_scale
            k_column = tl.load(key_rows + column, mask=is_real, other=0) * key_scale
            decay_column = tl.load(
                trace_decays + head_index * KEY_DIM + column, mask=is_real, other=0
            )
            decayed_keys = (
                tl.exp(tl.minimum(decay_column[:, None] - decay_column[None, :], 0.0))
                * k_column[None, :]
            )
            weights += q_column[:, None] * decayed_keys
            system += k_column[:, None] * decayed_keys
    else:
        pair_decay = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))
        weights = weights * pair_decay
        system = system * pair_decay
        outputs = outputs * tl.exp(decay)[:, None]
        recalled = recalled * tl.exp(decay)[:, None]

    is_output = is_real[:, None] & (lane[None, :] < VALUE_DIM)
    pointers = values + token[:, None] * value_stride + head * VALUE_DIM + lane[None, :]
    v = tl.load(pointers, mask=is_output, other=0).to(tl.float32)
    if gates is None:
        updates = v * _softplus(step)[:, None]
        outputs += v * tl.load(skip + head).to(tl.float32)
    else:
        # Under the delta rule, a node's update depends on those of its ancestors. That is a
        # triangular system.
        gate = tl.load(gates + token * gate_stride + head, mask=is_real, other=0).to(tl.float32)
        beta = tl.sigmoid(gate)[:, None]
        inverse = _invert(tl.where(is_seen & is_below, beta * system, 0.0), NODES, LEVELS)
        updates = _dot(inverse, beta * (v - recalled))
    outputs += _dot(tl.where(is_seen, weights, 0.0), updates)
    pointers = head_index[:, None] * VALUE_DIM + lane[None, :]
    tl.store(trace_updates + pointers, updates, mask=is_output)
    tl.store(output + pointers, outputs, mask=is_output)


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
    requests, width, _ = ancestors.shape
    _, heads, value_dim = values.shape
    # `tl.dot` needs at least 16 elements along each axis.
    padded_width = max(16, triton.next_power_of_2(width))
    lanes = max(16, min(2048 // padded_width, 64, triton.next_power_of_2(value_dim)))
    _, key_heads, key_dim = keys.shape
    by_channel = steps.shape[2] > 1
    levels = padded_width.bit_length() - 1
    output = values.new_empty(values.shape)
    solve_nodes[requests, heads, triton.cdiv(value_dim, lanes)](
        *(queries, keys, values, steps, gates, rates, step_bias, skip),
        *(ancestors, states, slots, *trace, output),
        *(0 if x is None else x.stride(0) for x in (queries, keys, values, steps, gates, states)),
        *(floor, by_channel, heads, heads // key_heads, key_dim, value_dim),
        *(width, padded_width, levels, _KEYS, lanes),
        num_warps=4 if padded_width == 16 else 8,
        maxnreg=255,
        num_stages=1,
    )
    return output
