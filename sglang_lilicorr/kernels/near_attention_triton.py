"""Implements `attend_near` in Triton. A program takes a request's queries that share a KV head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 32
# A query that has seen no key yet has this peak. With minus infinity, its rescaling would be NaN.
_FLOOR = tl.constexpr(-1e30)
_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


@triton.jit
def _load_cache(pointers: tl.tensor, mask: tl.tensor, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """Load keys or values from the cache, and decode them if they are 8-bit floats.

    Those arrive as bytes, because Triton cannot convert E4M3 before sm_89. Their bits are moved
    into a float16, and the factor of 256 makes up for E4M3's smaller exponent bias.
    """
    x = tl.load(pointers, mask=mask, other=0)
    if EXPONENT_BITS == 5:
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif EXPONENT_BITS == 4:
        bits = ((x & 128).to(tl.uint16) << 8) | ((x & 127).to(tl.uint16) << 7)
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return x


@triton.jit(do_not_specialize=["mass_token_stride", "mass_head_stride"])
def merge_near_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    far: tl.tensor,
    log_masses: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    key_stride: int,
    value_stride: int,
    mass_token_stride: int,
    mass_head_stride: int,
    log_unit: float,
    score_scale: float,
    value_scale: float,
    CAP: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    NEAR: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LANES: tl.constexpr,
    EXTRA_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Continue an online softmax from the prefix's result, over the sink and the near keys.

    `peak` is the highest score so far, `total` the sum of exp(score - peak), and `weighted` the sum
    of the values under those weights. The whole prefix enters as one key whose score is its
    log-sum-exp.
    """
    request = tl.program_id(0)
    kv_head = tl.program_id(1)
    lane = tl.arange(0, LANES)[None, :]
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    is_real = row < WIDTH * GROUP
    token = request * WIDTH + row // GROUP
    head = kv_head * GROUP + row % GROUP
    query_index = (token * tl.num_programs(1) * GROUP + head)[:, None]
    q = tl.load(
        queries + query_index * KEY_DIM + lane, mask=is_real[:, None] & (lane < KEY_DIM), other=0
    )
    is_output = is_real[:, None] & (lane < VALUE_DIM)
    if EXTRA_LANES > 0:  # Latent attention's keys are its values and a few more channels.
        extra_lane = LANES + tl.arange(0, EXTRA_LANES)[None, :]
        is_extra = is_real[:, None] & (extra_lane < KEY_DIM)
        extra_q = tl.load(queries + query_index * KEY_DIM + extra_lane, mask=is_extra, other=0)

    peak = tl.full([ROWS], _FLOOR, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, LANES], tl.float32)
    if far is not None:
        mass_pointers = log_masses + token * mass_token_stride + head * mass_head_stride
        mass = tl.load(mass_pointers, mask=is_real, other=0.0) * log_unit
        has_far = tl.abs(mass) < -_FLOOR  # An empty prefix has no finite log-sum-exp.
        far_output = tl.load(
            far + query_index * VALUE_DIM + lane, mask=is_output & has_far[:, None], other=0
        )
        # The prefix's result has the values' scale already, and the end applies that to the sum.
        weighted = far_output.to(tl.float32) / value_scale
        peak = tl.where(has_far, mass, _FLOOR)
        total = has_far.to(tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        sink_peak = tl.maximum(peak, sink)
        weighted *= tl.exp(peak - sink_peak)[:, None]
        total = total * tl.exp(peak - sink_peak) + tl.exp(sink - sink_peak)
        peak = sink_peak

    for start in range(0, NEAR, TILE):
        key = start + tl.arange(0, TILE)
        slot = tl.load(slots + request * NEAR + key, mask=key < NEAR, other=-1).to(tl.int64)
        is_read = slot >= 0
        pointers = keys + slot[:, None] * key_stride + kv_head * KEY_DIM + lane
        k = _load_cache(pointers, is_read[:, None] & (lane < KEY_DIM), EXPONENT_BITS).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * score_scale
        if EXTRA_LANES > 0:
            pointers = keys + slot[:, None] * key_stride + kv_head * KEY_DIM + extra_lane
            k = _load_cache(pointers, is_read[:, None] & (extra_lane < KEY_DIM), EXPONENT_BITS).to(
                q.dtype
            )
            scores += tl.dot(extra_q, tl.trans(k), input_precision="ieee") * score_scale
        if CAP > 0:  # This is CAP * tanh(scores / CAP).
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        is_pair = is_real[:, None] & is_read[None, :]
        is_seen = (
            tl.load(visible + token[:, None] * NEAR + key[None, :], mask=is_pair, other=0) != 0
        )
        scores = tl.where(is_seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        rescale = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        pointers = values + slot[:, None] * value_stride + kv_head * VALUE_DIM + lane
        v = _load_cache(pointers, is_read[:, None] & (lane < VALUE_DIM), EXPONENT_BITS).to(q.dtype)
        weighted = tl.dot(
            weights.to(q.dtype), v, weighted * rescale[:, None], input_precision="ieee"
        )
        peak = new_peak
        total = total * rescale + tl.sum(weights, 1)

    # The peak's own weight is 1, so only a query that saw no key has a lower total. It gets zeros.
    weighted *= (value_scale / tl.maximum(total, 1.0))[:, None]
    tl.store(output + query_index * VALUE_DIM + lane, weighted.to(q.dtype), mask=is_output)


def attend_near_triton(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    far: Tensor | None,
    log_mass: Tensor | None,
    log_unit: float,
    slots: Tensor,
    visible: Tensor,
    score_scale: float,
    value_scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    requests, width, near = visible.shape
    _, kv_heads, key_dim = keys.shape
    group = queries.shape[1] // kv_heads
    value_dim = values.shape[2]
    if exponent_bits := _EXPONENT_BITS.get(keys.dtype, 0):
        keys = keys.view(torch.uint8)
        values = values.view(torch.uint8)
    # `tl.dot` needs at least 16 elements along each axis.
    lanes = max(16, triton.next_power_of_2(value_dim))
    extra_lanes = max(16, triton.next_power_of_2(key_dim - lanes)) if key_dim > lanes else 0
    rows = 32 if width * group > 16 and lanes <= 128 else 16
    output = queries.new_empty(*queries.shape[:2], value_dim)
    mass_strides = (0, 0) if log_mass is None else log_mass.stride()
    merge_near_keys[requests, kv_heads, triton.cdiv(width * group, rows)](
        *(queries.contiguous(), keys, values, None if far is None else far.contiguous(), log_mass),
        *(slots.contiguous(), visible.contiguous(), sinks, output),
        *(keys.stride(0), values.stride(0), *mass_strides),
        *map(float, (log_unit, score_scale, value_scale, cap)),
        *(exponent_bits, width, near, group, key_dim, value_dim, lanes, extra_lanes, rows),
        TILE if lanes <= 256 else TILE // 2,
        num_warps=4 if lanes <= 256 else 8,
        num_stages=1,
    )
    return output
