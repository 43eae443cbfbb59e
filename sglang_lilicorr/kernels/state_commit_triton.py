"""`commit_states` in Triton: a program takes a tile of one request's state in one layer.

One compiled variant serves every batch size and width.
"""

import triton
import triton.language as tl
from torch import Tensor

CHANNELS = 256
VALUES = 32


@triton.jit
def _read_path(
    checkpoints: tl.tensor, starts: tl.tensor, ends: tl.tensor, interval: int, width: int
) -> tuple[tl.tensor, ...]:
    """The nodes to take in all, the checkpoint's slot, and the nodes before it or else -1."""
    request = tl.program_id(0)
    start, end = tl.load(starts + request).to(tl.int32), tl.load(ends + request).to(tl.int32)
    checkpoint, boundary = tl.load(checkpoints + request).to(tl.int64), end - end % interval
    before = tl.where(width > 1, boundary - start, 0)
    before = tl.where((checkpoint >= 0) & (boundary > start), before, -1)
    return tl.where(width > 1, end - start, 0), checkpoint, before


@triton.jit(do_not_specialize=["interval", "width"])
def shift_windows(
    windows: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    nodes: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    interval: int,
    width: int,
    layer_stride: int,
    slot_stride: int,
    channel_stride: int,
    age_stride: int,
    rows: int,
    channels: int,
    HELD: tl.constexpr,
    AGES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    count, checkpoint, before = _read_path(checkpoints, starts, ends, interval, width)
    own = tl.load(slots + request).to(tl.int64)
    channel = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    age = tl.arange(0, AGES)[:, None]
    is_real = (channel < channels) & (age < HELD)
    column = windows + layer * layer_stride + channel * channel_stride
    for turn in tl.static_range(2):
        taken, slot = (before, checkpoint) if turn == 0 else (count, own)
        if taken >= turn:
            depth = taken - HELD + age
            node = tl.load(nodes + request * width + depth, (depth >= 0) & (age < HELD), other=0)
            cells = inputs + (layer * rows + request * width + node) * channels + channel
            new = tl.load(cells, mask=is_real & (depth >= 0), other=0)
            cells = column + own * slot_stride + (taken + age) * age_stride
            old = tl.load(cells, mask=is_real & (depth < 0), other=0)
            tl.debug_barrier()  # Another thread may hold the cell that this one overwrites.
            cells = column + slot * slot_stride + age * age_stride
            tl.store(cells, tl.where(depth >= 0, new, old), mask=is_real)


@triton.jit(do_not_specialize=["interval", "width"])
def replay_path(
    states: tl.tensor,
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    nodes: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    interval: int,
    width: int,
    layer_stride: int,
    slot_stride: int,
    rows: int,
    BY_CHANNEL: tl.constexpr,
    HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    request, head = tl.program_id(0), tl.program_id(1) % HEADS
    layer = (tl.program_id(1) // HEADS).to(tl.int64)
    count, checkpoint, before = _read_path(checkpoints, starts, ends, interval, width)
    if (count > 0) | (before == 0):
        lane = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
        channel = tl.arange(0, KEYS)[None, :]
        is_key, is_value = channel < KEY_DIM, lane < VALUE_DIM
        tile = states + layer * layer_stride + (head * VALUE_DIM + lane) * KEY_DIM + channel
        own = tl.load(slots + request).to(tl.int64) * slot_stride
        state = tl.load(tile + own, mask=is_key & is_value, other=0).to(tl.float32)
        so_far = tl.zeros([1, KEYS], tl.float32)
        for depth in range(count + 1):
            if depth == before:
                tl.store(tile + checkpoint * slot_stride, state, mask=is_key & is_value)
            if depth < count:
                node = tl.load(nodes + request * width + depth)
                place = (layer * rows + request * width + node) * HEADS + head
                cells = place * KEY_DIM + channel if BY_CHANNEL else place + channel * 0
                decay = tl.load(decays + cells, mask=is_key, other=0)
                k = tl.load(keys + place // SHARE * KEY_DIM + channel, mask=is_key, other=0)
                u = tl.load(updates + place * VALUE_DIM + lane, mask=is_value, other=0)
                state, so_far = state * tl.exp(decay - so_far) + u * k, decay
        tl.store(tile + own, state, mask=is_key & is_value)


def commit_windows_triton(windows: Tensor, inputs: Tensor, slots: Tensor, *path: object) -> None:
    layers, _, channels, held = windows.shape
    shift_windows[len(slots), layers, triton.cdiv(channels, CHANNELS)](
        *(windows, inputs, slots, *path, *windows.stride(), *inputs.shape[1:]),
        *(held, triton.next_power_of_2(held), CHANNELS),
    )


def commit_states_triton(
    states: Tensor, keys: Tensor, updates: Tensor, decays: Tensor, slots: Tensor, *path: object
) -> None:
    layers, _, heads, value_dim, key_dim = states.shape
    replay_path[len(slots), layers * heads, triton.cdiv(value_dim, VALUES)](
        *(states, keys, updates, decays, slots, *path, *states.stride()[:2], keys.shape[1]),
        *(decays.shape[3] > 1, heads, heads // keys.shape[2], key_dim, value_dim),
        *(triton.next_power_of_2(key_dim), VALUES),
    )
