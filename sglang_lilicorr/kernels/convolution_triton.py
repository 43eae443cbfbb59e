"""`convolve_tree` in Triton: a program walks up from one node, for a tile of channels."""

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
    kept: tl.tensor,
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
    token, other = tl.program_id(0), tl.arange(0, NODES)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real, node, root = channel < CHANNELS, token % WIDTH, token - token % WIDTH
    is_above = tl.load(ancestors + token * WIDTH + other, mask=other < node, other=0) != 0
    slot = tl.maximum(tl.load(slots + token // WIDTH), 0).to(tl.int64)
    window = windows + slot * slot_stride + channel * channel_stride

    total = tl.zeros([TILE], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, mask=is_real, other=0)
    for age in tl.static_range(TAPS):
        cells = inputs + (root + node) * input_stride + channel
        x = tl.load(cells, mask=is_real & (node >= 0), other=0).to(kept.dtype.element_ty)
        if age == 0:
            tl.store(kept + token * CHANNELS + channel, x, mask=is_real)
        old = tl.load(window + (TAPS - 1 + node) * age_stride, mask=is_real & (node < 0), other=0)
        weight = tl.load(weights + channel * TAPS + TAPS - 1 - age, mask=is_real, other=0)
        total += (x.to(tl.float32) + old.to(tl.float32)) * weight.to(tl.float32)
        # A parent is the last of a node's ancestors. Above the root, -1 is the window's last.
        parent = tl.max(tl.where(is_above & (other < node), other, -1), 0)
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
    kept: Tensor,
) -> Tensor:
    output, width = inputs.new_empty(inputs.shape), ancestors.shape[1]
    convolve_nodes[len(inputs), triton.cdiv(len(weights), TILE)](
        *(inputs, weights.contiguous(), bias, ancestors, windows, slots, kept, output),
        *(inputs.stride(0), *windows.stride()),
        *(has_silu, *weights.shape, width, triton.next_power_of_2(width), TILE),
    )
    return output
