"""NVFP4 and FP8 weights, as Model-Optimizer and compressed-tensors store them, to dense ones."""

import torch
from torch import Tensor

from sglang_lilicorr.errors import LiLiCorrError

_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1; the fourth bit is the sign.
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Activations and the KV cache stay unquantised, so their scales have no use.
_UNUSED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def dequantize(
    tensors: dict[str, Tensor], source: str, fp8_block: object = None
) -> dict[str, Tensor]:
    """Replace each quantised weight and its scales by one float32 weight."""
    dense = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED)}
    for stored, tensor in tensors.items():
        name = stored.removesuffix("_packed")
        if tensor.ndim != 2 or not name.endswith("weight"):
            continue
        try:
            if tensor.dtype == torch.uint8:
                dense[name] = _from_nvfp4(name, dense.pop(stored), dense)
            elif tensor.dtype in _FP8:
                dense[name] = _from_fp8(name, tensor, dense, fp8_block)
        except ValueError as wanted:
            raise LiLiCorrError(
                f"{source}: the quantised {stored} needs the tensor {wanted}. "
                "Export the drafter again."
            ) from None
    return dense


def _from_nvfp4(name: str, packed: Tensor, others: dict[str, Tensor]) -> Tensor:
    rows, groups = packed.shape[0], 2 * packed.shape[1] // _GROUP
    scale = others.pop(f"{name}_scale", None)
    if scale is None or scale.shape != (rows, groups) or packed.shape[1] % (_GROUP // 2):
        raise ValueError(f"{name}_scale, with one value for each {_GROUP} weights")
    divisor = others.pop(f"{name}_global_scale", None)
    overall = others.pop(f"{name}_scale_2", None) if divisor is None else 1 / divisor.float()
    if overall is None or overall.numel() != 1:
        raise ValueError(f"{name}_scale_2, with one value")
    values = torch.tensor([*_MAGNITUDES, *(-m for m in _MAGNITUDES)], device="cpu")
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(rows, groups, _GROUP)
    return (values[codes.int()] * (scale.float() * overall.float().item())[..., None]).flatten(1)


def _from_fp8(name: str, weight: Tensor, others: dict[str, Tensor], block: object) -> Tensor:
    """Despite its name, `weight_scale_inv` multiplies too."""
    scale = others.pop(f"{name}_scale", others.pop(f"{name}_scale_inv", None))
    if scale is not None and scale.is_floating_point():
        if scale.numel() == 1 or scale.shape in ((len(weight),), (len(weight), 1)):
            return weight.float() * scale.float().view(-1, 1)
        match block:
            case [int(tall), int(wide)] if tall > 0 and wide > 0:
                rows, columns = (torch.arange(size, device="cpu") for size in weight.shape)
                rows, columns = rows // tall, columns // wide
                if scale.shape == (rows[-1] + 1, columns[-1] + 1):
                    return weight.float() * scale.float()[rows][:, columns]
    raise ValueError(
        f"{name}_scale, with one value in all, one a row, or one for each block of "
        "`quantization_config.weight_block_size`"
    )
