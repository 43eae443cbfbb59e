"""A short causal convolution over a tree: a node's earlier inputs are its ancestors'."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.kernels.convolution_triton import convolve_tree_triton
from sglang_lilicorr.kernels.launch import kernel, on_triton


class Filter(NamedTuple):
    weights: Tensor
    """[channels, taps]; the last tap is a token's own."""
    bias: Tensor | None
    has_silu: bool


@kernel
def convolve_tree(
    inputs: Tensor, taps: Filter, ancestors: Tensor, windows: Tensor, slots: Tensor, kept: Tensor
) -> Tensor:
    """The outputs for `inputs` [N * Q, channels], which are also copied to the start of `kept`.

    `windows[slots]` [N, channels, taps - 1] are the inputs before each root, and stay as they are.
    """
    if on_triton(inputs):
        return convolve_tree_triton(inputs, *taps, ancestors, windows, slots, kept)
    return convolve_tree_torch(inputs, taps, ancestors, windows, slots, kept)


def convolve_tree_torch(
    inputs: Tensor, taps: Filter, ancestors: Tensor, windows: Tensor, slots: Tensor, kept: Tensor
) -> Tensor:
    (requests, width, _), held = ancestors.shape, windows.shape[2]
    own = kept[: len(inputs)].copy_(inputs).view(requests, width, -1)
    known = torch.cat([windows[slots.clamp(min=0)].mT, own], dim=1)
    is_self = torch.eye(width, dtype=torch.bool, device=inputs.device)
    seen = F.pad(ancestors.tril().bool() | is_self, (held, 0), value=True)
    latest = (seen * seen.cumsum(-1)).topk(held + 1).indices
    rows = torch.arange(requests, device=inputs.device)[:, None, None]
    return apply_filter(known[rows, latest.flip(-1)].flatten(0, 1).mT, taps).to(inputs.dtype)


def apply_filter(spans: Tensor, taps: Filter) -> Tensor:
    """[..., channels] in float32, for the latest inputs [..., channels, taps]."""
    output = (spans.float() * taps.weights).sum(-1)
    output = output if taps.bias is None else output + taps.bias
    return F.silu(output) if taps.has_silu else output
