"""Expands NVFP4 and FP8 weights, as Model-Optimizer and compressed-tensors store them."""

import torch
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError

_NVFP4_GROUP_SIZE = 16
# The low three bits of a 4-bit weight pick one of these, and the fourth bit is the sign.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Activations and the KV cache stay unquantised, so their scales have no use.
_UNUSED_SCALES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def dequantize(
    tensors: dict[str, Tensor], source: str, fp8_block: object = None
) -> dict[str, Tensor]:
    """Replace each quantised weight and its scales by one float32 weight.

    `fp8_block` is the unchecked `weight_block_size` of config.json, if it has one.
    """
    dense = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_SCALES)}
    for stored_name, tensor in tensors.items():
        name = stored_name.removesuffix("_packed")
        if tensor.ndim != 2 or not name.endswith("weight"):
            continue
        try:
            if tensor.dtype == torch.uint8:
                dense[name] = _from_nvfp4(name, dense.pop(stored_name), dense)
            elif tensor.dtype in _FP8:
                dense[name] = _from_fp8(name, tensor, dense, fp8_block)
        except ValueError as missing:
            raise LiLiCorrError(
                f"{source}: the quantised {stored_name} needs the tensor {missing}. "
                "Export the drafter again."
            ) from None
    return dense


def _from_nvfp4(name: str, packed: Tensor, tensors_left: dict[str, Tensor]) -> Tensor:
    """Expand a weight and pop its scales. A ValueError describes a scale that is missing."""
    rows = packed.shape[0]
    groups = 2 * packed.shape[1] // _NVFP4_GROUP_SIZE
    scale = tensors_left.pop(f"{name}_scale", None)
    if scale is None or scale.shape != (rows, groups) or packed.shape[1] % (_NVFP4_GROUP_SIZE // 2):
        raise ValueError(f"{name}_scale, with one value for each {_NVFP4_GROUP_SIZE} weights")
    # compressed-tensors divides by the scale of the whole tensor, and Model-Optimizer multiplies.
    divisor = tensors_left.pop(f"{name}_global_scale", None)
    tensor_scale = (
        tensors_left.pop(f"{name}_scale_2", None) if divisor is None else 1 / divisor.float()
    )
    if tensor_scale is None or tensor_scale.numel() != 1:
        raise ValueError(f"{name}_scale_2, with one value")
    values = torch.tensor([*_E2M1_MAGNITUDES, *(-m for m in _E2M1_MAGNITUDES)], device="cpu")
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(rows, groups, _NVFP4_GROUP_SIZE)
    group_scales = scale.float() * tensor_scale.float().item()
    return (values[codes.int()] * group_scales[..., None]).flatten(1)


def _from_fp8(name: str, weight: Tensor, tensors_left: dict[str, Tensor], block: object) -> Tensor:
    """Expand a weight and pop its scale. A ValueError describes the scale that is missing."""
    # Despite its name, `weight_scale_inv` is a factor too.
    scale = tensors_left.pop(f"{name}_scale", tensors_left.pop(f"{name}_scale_inv", None))
    if scale is not None and scale.is_floating_point():
        if scale.numel() == 1 or scale.shape in ((len(weight),), (len(weight), 1)):
            return weight.float() * scale.float().view(-1, 1)
        match block:
            case [int(block_rows), int(block_columns)] if block_rows > 0 and block_columns > 0:
                rows = torch.arange(weight.shape[0], device="cpu") // block_rows
                columns = torch.arange(weight.shape[1], device="cpu") // block_columns
                if scale.shape == (rows[-1] + 1, columns[-1] + 1):
                    return weight.float() * scale.float()[rows][:, columns]
    raise ValueError(
        f"{name}_scale, with a single value, one for each row, or one for each block of "
        "`quantization_config.weight_block_size`"
    )
