"""Runs a short causal convolution over a tree, where a node's earlier inputs are its ancestors'."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.convolution_triton import convolve_tree_triton
from sglang_lilicorr.kernels.launch import kernel, on_triton


class Filter(NamedTuple):
    """The parameters of a recurrent layer's depthwise convolution."""

    weights: Tensor
    """[channels, taps]. The last tap applies to the current token."""
    bias: Tensor | None
    has_silu: bool


@kernel
def convolve_tree(
    inputs: Tensor,
    taps: Filter,
    ancestors: Tensor,
    windows: Tensor,
    slots: Tensor,
    saved_inputs: Tensor,
) -> Tensor:
    """Return the convolution's outputs for `inputs` [N * Q, channels].

    `windows[slots]` [N, channels, taps - 1] are the inputs before each root. They are not changed,
    since the accepted path is not known yet. Instead, the inputs are copied to the start of
    `saved_inputs`, where the commit finds them.
    """
    if on_triton(inputs):
        return convolve_tree_triton(inputs, *taps, ancestors, windows, slots, saved_inputs)
    return convolve_tree_torch(inputs, taps, ancestors, windows, slots, saved_inputs)


def convolve_tree_torch(
    inputs: Tensor,
    taps: Filter,
    ancestors: Tensor,
    windows: Tensor,
    slots: Tensor,
    saved_inputs: Tensor,
) -> Tensor:
    requests, width, _ = ancestors.shape
    window_size = windows.shape[2]
    node_inputs = saved_inputs[: len(inputs)].copy_(inputs).view(requests, width, -1)
    history = torch.cat([windows[slots.clamp(min=0)].mT, node_inputs], dim=1)

    # A node sees the window, its ancestors and itself. The filter reads the latest of those.
    is_self = torch.eye(width, dtype=torch.bool, device=inputs.device)
    is_seen = F.pad(ancestors.tril().bool() | is_self, (window_size, 0), value=True)
    latest_first = (is_seen * is_seen.cumsum(-1)).topk(window_size + 1).indices
    rows = torch.arange(requests, device=inputs.device)[:, None, None]
    spans = history[rows, latest_first.flip(-1)].flatten(0, 1).mT
    return apply_filter(spans, taps).to(inputs.dtype)


def apply_filter(spans: Tensor, taps: Filter) -> Tensor:
    """Filter each token's latest inputs [..., channels, taps], to [..., channels] in float32."""
    output = (spans.float() * taps.weights).sum(-1)
    output = output if taps.bias is None else output + taps.bias
    return F.silu(output) if taps.has_silu else output
