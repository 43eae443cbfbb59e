"""`attend_near` in Triton: a program takes the queries of one request that share a KV head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 32
_FLOOR = tl.constexpr(-1e30)  # A finite peak for a query that has seen no key yet.
_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


@triton.jit
def _load_cache(cells: tl.tensor, mask: tl.tensor, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """8-bit floats arrive as bytes, since Triton cannot convert E4M3 before sm_89."""
    x = tl.load(cells, mask=mask, other=0)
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
    MORE_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)[None, :]
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    is_real = row < WIDTH * GROUP
    token, head = request * WIDTH + row // GROUP, kv_head * GROUP + row % GROUP
    place = (token * tl.num_programs(1) * GROUP + head)[:, None]
    q = tl.load(queries + place * KEY_DIM + lane, mask=is_real[:, None] & (lane < KEY_DIM), other=0)
    is_output = is_real[:, None] & (lane < VALUE_DIM)
    if MORE_LANES > 0:  # Latent attention's keys are its values and a few more channels.
        more = LANES + tl.arange(0, MORE_LANES)[None, :]
        is_more = is_real[:, None] & (more < KEY_DIM)
        more_q = tl.load(queries + place * KEY_DIM + more, mask=is_more, other=0)

    peak, total = tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, LANES], tl.float32)
    if far is not None:
        own_mass = log_masses + token * mass_token_stride + head * mass_head_stride
        mass = tl.load(own_mass, mask=is_real, other=0.0) * log_unit
        has_far = tl.abs(mass) < -_FLOOR
        before = tl.load(far + place * VALUE_DIM + lane, mask=is_output & has_far[:, None], other=0)
        mixed = before.to(tl.float32) / value_scale
        peak, total = tl.where(has_far, mass, _FLOOR), has_far.to(tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        top = tl.maximum(peak, sink)
        mixed *= tl.exp(peak - top)[:, None]
        peak, total = top, total * tl.exp(peak - top) + tl.exp(sink - top)

    for start in range(0, NEAR, TILE):
        key = start + tl.arange(0, TILE)
        slot = tl.load(slots + request * NEAR + key, mask=key < NEAR, other=-1).to(tl.int64)
        is_read = slot >= 0
        cells = keys + slot[:, None] * key_stride + kv_head * KEY_DIM + lane
        k = _load_cache(cells, is_read[:, None] & (lane < KEY_DIM), EXPONENT_BITS).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * score_scale
        if MORE_LANES > 0:
            cells = keys + slot[:, None] * key_stride + kv_head * KEY_DIM + more
            k = _load_cache(cells, is_read[:, None] & (more < KEY_DIM), EXPONENT_BITS).to(q.dtype)
            scores += tl.dot(more_q, tl.trans(k), input_precision="ieee") * score_scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        both = is_real[:, None] & is_read[None, :]
        is_seen = tl.load(visible + token[:, None] * NEAR + key[None, :], mask=both, other=0) != 0
        scores = tl.where(is_seen, scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        cells = values + slot[:, None] * value_stride + kv_head * VALUE_DIM + lane
        v = _load_cache(cells, is_read[:, None] & (lane < VALUE_DIM), EXPONENT_BITS).to(q.dtype)
        mixed = tl.dot(weights.to(q.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak, total = higher, total * decay + tl.sum(weights, 1)

    mixed *= (value_scale / tl.maximum(total, 1.0))[:, None]
    tl.store(output + place * VALUE_DIM + lane, mixed.to(q.dtype), mask=is_output)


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
    (requests, width, near), (_, kv_heads, key_dim) = visible.shape, keys.shape
    group, value_dim = queries.shape[1] // kv_heads, values.shape[2]
    if exponent_bits := _EXPONENT_BITS.get(keys.dtype, 0):
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    lanes = max(16, triton.next_power_of_2(value_dim))
    more_lanes = max(16, triton.next_power_of_2(key_dim - lanes)) if key_dim > lanes else 0
    rows = 32 if width * group > 16 and lanes <= 128 else 16
    output = queries.new_empty(*queries.shape[:2], value_dim)
    merge_near_keys[requests, kv_heads, triton.cdiv(width * group, rows)](
        *(queries.contiguous(), keys, values, None if far is None else far.contiguous(), log_mass),
        *(slots.contiguous(), visible.contiguous(), sinks, output),
        *(keys.stride(0), values.stride(0), *((0, 0) if log_mass is None else log_mass.stride())),
        *map(float, (log_unit, score_scale, value_scale, cap)),
        *(exponent_bits, width, near, group, key_dim, value_dim, lanes, more_lanes, rows),
        TILE if lanes <= 256 else TILE // 2,
        num_warps=4 if lanes <= 256 else 8,
        num_stages=1,
    )
    return output
