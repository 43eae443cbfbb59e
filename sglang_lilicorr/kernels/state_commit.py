"""Advances every recurrent layer's state along the accepted path, from the verify's trace."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.recurrence import Trace, state_after
from sglang_lilicorr.kernels.state_commit_triton import commit_states_triton, commit_windows_triton


class StatePool(NamedTuple):
    """The state of all recurrent layers, and what the latest verify kept of each node.

    A target whose only recurrent layers are short convolutions has empty `states`.
    """

    windows: Tensor
    """[layers, slots, channels, taps - 1]: the convolutions' latest inputs."""
    states: Tensor
    """[layers, slots, heads, values, keys]"""
    inputs: Tensor
    """[layers, nodes, channels]: the convolutions' inputs in the latest verify."""
    trace: Trace


class StateSlots(NamedTuple):
    """Where the states of a batch's requests are in the `StatePool`."""

    current: Tensor
    """[N]: the slot of each request's running state."""
    checkpoints: Tensor
    """[N]: the slot for the prefix cache's copy of the state. A negative one means no copy."""
    interval: int
    """That copy is written whenever a request's length reaches a multiple of this."""


def with_traces(windows: Tensor, states: Tensor, nodes: int, by_channel: bool) -> StatePool:
    """Make a pool of SGLang's `windows` and `states`, with room for a verify of `nodes` nodes.

    `by_channel` says that each channel of the keys has its own decay, as in KDA.
    """
    layers, _, heads, value_dim, key_dim = states.shape
    channels = windows.shape[2]
    has_states = states.numel() > 0
    # The convolution's channels are the values, the queries and the keys.
    key_heads = (channels - heads * value_dim) // (2 * key_dim) if has_states else 0
    traced_nodes = nodes if has_states else 0

    def buffer(*shape: int) -> Tensor:
        return states.new_zeros(layers, traced_nodes, *shape, dtype=torch.float32)

    trace = Trace(
        keys=buffer(key_heads, key_dim),
        updates=buffer(heads, value_dim),
        decays=buffer(heads, key_dim if by_channel else 1),
    )
    return StatePool(windows, states, windows.new_zeros(layers, nodes, channels), trace)


@kernel
def commit_states(
    pool: StatePool, slots: StateSlots, nodes: Tensor, starts: Tensor, ends: Tensor
) -> None:
    """Advance each request's state from `starts` to `ends` tokens, along its `nodes` [N, Q].

    A step of width 1 has already advanced the states itself, so only the checkpoints are left to
    write.
    """
    if not on_triton(nodes):
        commit_states_torch(pool, slots, nodes, starts, ends)
        return
    width = nodes.shape[1]
    path = slots.current, slots.checkpoints, nodes.contiguous(), starts, ends, slots.interval, width
    commit_windows_triton(pool.windows, pool.inputs, *path)
    if pool.states.numel():
        commit_states_triton(pool.states, *pool.trace, *path)


def commit_states_torch(
    pool: StatePool, slots: StateSlots, nodes: Tensor, starts: Tensor, ends: Tensor
) -> None:
    width = nodes.shape[1]
    columns = slots.current, slots.checkpoints, starts, ends
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for request, (current, checkpoint, start, end) in enumerate(rows):
        boundary = end - end % slots.interval
        # The checkpoint goes first, because it starts from the state that the last stop overwrites.
        stops = [(checkpoint, boundary)] if checkpoint >= 0 and boundary > start else []
        for slot, stop in [*stops, (current, end)]:
            if width == 1:
                pool.windows[:, slot] = pool.windows[:, current]
                pool.states[:, slot] = pool.states[:, current]
                continue
            path = request * width + nodes[request, : stop - start]
            history = torch.cat([pool.windows[:, current], pool.inputs[:, path].mT], dim=-1)
            pool.windows[:, slot] = history[..., len(path) :]
            if pool.states.numel():
                trace = Trace(*(part[:, path] for part in pool.trace))
                pool.states[:, slot] = state_after(pool.states[:, current], trace)
