"""NVFP4 weights, as NVIDIA publishes its drafters, to dense ones."""

import torch

from sglang_lilicorr.errors import LiLiCorrError

_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # E2M1; the fourth bit is the sign.


def dequantize(tensors: dict[str, torch.Tensor], source: str) -> dict[str, torch.Tensor]:
    """Replace each packed weight and its scales by one float32 weight."""
    dense = dict(tensors)
    values = torch.tensor([*_MAGNITUDES, *(-m for m in _MAGNITUDES)], device="cpu")
    for name, packed in tensors.items():
        if packed.dtype != torch.uint8 or packed.ndim != 2 or not name.endswith(".weight"):
            continue
        rows, groups = packed.shape[0], 2 * packed.shape[1] // _GROUP
        scale = dense.pop(f"{name}_scale", None)
        if scale is None or scale.shape != (rows, groups) or packed.shape[1] % (_GROUP // 2):
            raise _bad_scale(source, f"{name}_scale", f"one value for each {_GROUP} weights")
        overall = dense.pop(f"{name}_scale_2", None)
        if overall is None or overall.numel() != 1:
            raise _bad_scale(source, f"{name}_scale_2", "one value")
        # Activations stay unquantised, so their scale has no use.
        dense.pop(name.removesuffix("weight") + "input_scale", None)
        codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(rows, groups, _GROUP)
        weight = values[codes.int()] * (scale.float() * overall.float().item()).unsqueeze(-1)
        dense[name] = weight.flatten(1)
    return dense


def _bad_scale(source: str, name: str, wanted: str) -> LiLiCorrError:
    return LiLiCorrError(
        f"{source}: an NVFP4 weight needs the tensor {name}, with {wanted}. "
        "Export the drafter again."
    )
