"""Takes every recurrent layer's state along the accepted path, from what the verify has kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel, on_triton
from sglang_lilicorr.kernels.recurrence import Trace, state_after
from sglang_lilicorr.kernels.state_commit_triton import commit_states_triton, commit_windows_triton


class StatePool(NamedTuple):
    """Of all recurrent layers. A target with only short convolutions has empty states."""

    windows: Tensor
    """[layers, slots, channels, taps - 1]: the convolutions' latest inputs."""
    states: Tensor
    """[layers, slots, heads, values, keys]"""
    inputs: Tensor
    """[layers, nodes, channels]: the latest verify's, as is the next."""
    trace: Trace


class StateSlots(NamedTuple):
    """Each [N]."""

    own: Tensor
    checkpoints: Tensor
    """Where the prefix cache wants the state at each multiple of `interval`; negative for none."""
    interval: int


def with_traces(windows: Tensor, states: Tensor, nodes: int, by_channel: bool) -> StatePool:
    """SGLang's states, with room for what a verify of so many `nodes` keeps."""
    (layers, _, heads, values, keys), channels = states.shape, windows.shape[2]
    key_heads = (channels - heads * values) // (2 * keys) if states.numel() else 0
    sizes = (key_heads, keys), (heads, values), (heads, keys if by_channel else 1)
    nodes_kept = nodes if states.numel() else 0
    trace = (states.new_zeros(layers, nodes_kept, *size, dtype=torch.float32) for size in sizes)
    return StatePool(windows, states, windows.new_zeros(layers, nodes, channels), Trace(*trace))


@kernel
def commit_states(
    pool: StatePool, slots: StateSlots, nodes: Tensor, starts: Tensor, ends: Tensor
) -> None:
    """The requests went from `starts` to `ends` tokens, along the first of their `nodes` [N, Q].

    A step of one node has moved the states itself, and leaves only the checkpoints to write.
    """
    if not on_triton(nodes):
        commit_states_torch(pool, slots, nodes, starts, ends)
        return
    path = *slots[:2], nodes.contiguous(), starts, ends, slots.interval, nodes.shape[1]
    commit_windows_triton(pool.windows, pool.inputs, *path)
    if pool.states.numel():
        commit_states_triton(pool.states, *pool.trace, *path)


def commit_states_torch(
    pool: StatePool, slots: StateSlots, nodes: Tensor, starts: Tensor, ends: Tensor
) -> None:
    width = nodes.shape[1]
    rows = zip(*(part.tolist() for part in (*slots[:2], starts, ends)), strict=True)
    for request, (own, checkpoint, start, end) in enumerate(rows):
        boundary = end - end % slots.interval
        stops = [(checkpoint, boundary)] if checkpoint >= 0 and boundary > start else []
        for slot, stop in [*stops, (own, end)]:
            if width == 1:
                pool.windows[:, slot] = pool.windows[:, own]
                pool.states[:, slot] = pool.states[:, own]
                continue
            path = request * width + nodes[request, : stop - start]
            known = torch.cat([pool.windows[:, own], pool.inputs[:, path].mT], dim=-1)
            pool.windows[:, slot] = known[..., len(path) :]
            if pool.states.numel():
                trace = Trace(*(part[:, path] for part in pool.trace))
                pool.states[:, slot] = state_after(pool.states[:, own], trace)
