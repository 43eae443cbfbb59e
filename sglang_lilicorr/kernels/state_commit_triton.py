"""Implements `commit_states` in Triton, with one kernel for the windows and one for the states.

Each program takes a tile of one request in one layer. One compiled variant of each kernel serves
every batch size and width.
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
    """Return the number of nodes to apply, the checkpoint's slot, and the checkpoint's depth.

    That depth is how many of the nodes the checkpoint includes, or -1 if none is due. A step of
    width 1 has updated the state itself, so it has no nodes to apply.
    """
    request = tl.program_id(0)
    start = tl.load(starts + request).to(tl.int32)
    end = tl.load(ends + request).to(tl.int32)
    checkpoint = tl.load(checkpoints + request).to(tl.int64)
    boundary = end - end % interval
    checkpoint_depth = tl.where(width > 1, boundary - start, 0)
    checkpoint_depth = tl.where((checkpoint >= 0) & (boundary > start), checkpoint_depth, -1)
    return tl.where(width > 1, end - start, 0), checkpoint, checkpoint_depth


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
    WINDOW: tl.constexpr,
    AGES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Shift the accepted nodes' inputs into a convolution's window of its latest inputs."""
    request = tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    count, checkpoint, checkpoint_depth = _read_path(checkpoints, starts, ends, interval, width)
    request_slot = tl.load(slots + request).to(tl.int64)
    channel = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    age = tl.arange(0, AGES)[:, None]
    is_real = (channel < channels) & (age < WINDOW)
    column = windows + layer * layer_stride + channel * channel_stride
    # Turn 0 writes the checkpoint, and turn 1 then overwrites the window that both start from.
    # `applied >= turn` skips a checkpoint that is not due (-1), and a window with no new node (0).
    for turn in tl.static_range(2):
        applied, slot = (checkpoint_depth, checkpoint) if turn == 0 else (count, request_slot)
        if applied >= turn:
            depth = applied - WINDOW + age
            node = tl.load(nodes + request * width + depth, (depth >= 0) & (age < WINDOW), other=0)
            pointers = inputs + (layer * rows + request * width + node) * channels + channel
            from_path = tl.load(pointers, mask=is_real & (depth >= 0), other=0)
            pointers = column + request_slot * slot_stride + (applied + age) * age_stride
            from_window = tl.load(pointers, mask=is_real & (depth < 0), other=0)
            tl.debug_barrier()  # Another thread may hold the cell that this one overwrites.
            pointers = column + slot * slot_stride + age * age_stride
            tl.store(pointers, tl.where(depth >= 0, from_path, from_window), mask=is_real)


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
    """Apply the accepted nodes to the state in turn, and store the checkpoint on the way."""
    request = tl.program_id(0)
    head = tl.program_id(1) % HEADS
    layer = (tl.program_id(1) // HEADS).to(tl.int64)
    count, checkpoint, checkpoint_depth = _read_path(checkpoints, starts, ends, interval, width)
    if (count > 0) | (checkpoint_depth == 0):
        lane = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
        channel = tl.arange(0, KEYS)[None, :]
        is_key = channel < KEY_DIM
        is_value = lane < VALUE_DIM
        tile = states + layer * layer_stride + (head * VALUE_DIM + lane) * KEY_DIM + channel
        slot_offset = tl.load(slots + request).to(tl.int64) * slot_stride
        state = tl.load(tile + slot_offset, mask=is_key & is_value, other=0).to(tl.float32)
        previous_decay = tl.zeros([1, KEYS], tl.float32)
        for depth in range(count + 1):
            if depth == checkpoint_depth:
                tl.store(tile + checkpoint * slot_stride, state, mask=is_key & is_value)
            if depth < count:
                node = tl.load(nodes + request * width + depth)
                head_index = (layer * rows + request * width + node) * HEADS + head
                pointers = (
                    head_index * KEY_DIM + channel if BY_CHANNEL else head_index + channel * 0
                )
                # The trace holds each node's log-decay summed from the root.
                decay = tl.load(decays + pointers, mask=is_key, other=0)
                k = tl.load(keys + head_index // SHARE * KEY_DIM + channel, mask=is_key, other=0)
                u = tl.load(updates + head_index * VALUE_DIM + lane, mask=is_value, other=0)
                state = state * tl.exp(decay - previous_decay) + u * k
                previous_decay = decay
        tl.store(tile + slot_offset, state, mask=is_key & is_value)


def commit_windows_triton(windows: Tensor, inputs: Tensor, slots: Tensor, *path: object) -> None:
    """Launch `shift_windows`. `path` holds its arguments from `checkpoints` to `width`."""
    layers, _, channels, window = windows.shape
    shift_windows[len(slots), layers, triton.cdiv(channels, CHANNELS)](
        *(windows, inputs, slots, *path, *windows.stride(), *inputs.shape[1:]),
        *(window, triton.next_power_of_2(window), CHANNELS),
    )


def commit_states_triton(
    states: Tensor, keys: Tensor, updates: Tensor, decays: Tensor, slots: Tensor, *path: object
) -> None:
    """Launch `replay_path`. `path` holds its arguments from `checkpoints` to `width`."""
    layers, _, heads, value_dim, key_dim = states.shape
    by_channel = decays.shape[3] > 1
    replay_path[len(slots), layers * heads, triton.cdiv(value_dim, VALUES)](
        *(states, keys, updates, decays, slots, *path, *states.stride()[:2], keys.shape[1]),
        *(by_channel, heads, heads // keys.shape[2], key_dim, value_dim),
        *(triton.next_power_of_2(key_dim), VALUES),
    )
