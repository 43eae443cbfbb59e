"""Implements `convolve_tree` in Triton. Each program handles one node and a tile of channels."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


@triton.jit
def convolve_nodes(
    inputs: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    ancestors: tl.tensor,
    windows: tl.tensor,
    slots: tl.tensor,
    saved_inputs: tl.tensor,
    output: tl.tensor,
    input_stride: int,
    slot_stride: int,
    channel_stride: int,
    age_stride: int,
    HAS_SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Walk up from a node through its ancestors, and apply one tap of the filter at each.

    Above the root, `node` turns negative and counts back through the stored window: -1 is its
    latest input.
    """
    token = tl.program_id(0)
    other = tl.arange(0, NODES)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real = channel < CHANNELS
    node = token % WIDTH
    root = token - token % WIDTH
    is_ancestor = tl.load(ancestors + token * WIDTH + other, mask=other < node, other=0) != 0
    slot = tl.maximum(tl.load(slots + token // WIDTH), 0).to(tl.int64)
    window = windows + slot * slot_stride + channel * channel_stride

    total = tl.zeros([TILE], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, mask=is_real, other=0)
    for age in tl.static_range(TAPS):
        pointers = inputs + (root + node) * input_stride + channel
        from_tree = tl.load(pointers, mask=is_real & (node >= 0), other=0).to(
            saved_inputs.dtype.element_ty
        )
        if age == 0:
            tl.store(saved_inputs + token * CHANNELS + channel, from_tree, mask=is_real)
        from_window = tl.load(
            window + (TAPS - 1 + node) * age_stride, mask=is_real & (node < 0), other=0
        )
        weight = tl.load(weights + channel * TAPS + TAPS - 1 - age, mask=is_real, other=0)
        total += (from_tree.to(tl.float32) + from_window.to(tl.float32)) * weight.to(tl.float32)
        # Nodes come after their ancestors, so the parent is the ancestor with the highest index.
        parent = tl.max(tl.where(is_ancestor & (other < node), other, -1), 0)
        node = tl.minimum(parent, node - 1)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(output + token * CHANNELS + channel, total, mask=is_real)


def convolve_tree_triton(
    inputs: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    has_silu: bool,
    ancestors: Tensor,
    windows: Tensor,
    slots: Tensor,
    saved_inputs: Tensor,
) -> Tensor:
    channels, taps = weights.shape
    width = ancestors.shape[1]
    output = inputs.new_empty(inputs.shape)
    convolve_nodes[len(inputs), triton.cdiv(channels, TILE)](
        *(inputs, weights.contiguous(), bias, ancestors, windows, slots, saved_inputs, output),
        *(inputs.stride(0), *windows.stride()),
        *(has_silu, channels, taps, width, triton.next_power_of_2(width), TILE),
    )
    return output
