"""Writing a drafter in the public format."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.checkpoint.tensors import check_shapes
from sglang_lilicorr.errors import LiLiCorrError


def export_drafter(
    folder: Path, config: DrafterConfig, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Write config.json and a bfloat16 model.safetensors. No file is ever left half written."""
    check_shapes(config, {name: tuple(t.shape) for name, t in tensors.items()}, str(folder))
    stored = {
        name: tensor.detach().to("cpu", torch.bfloat16, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    for name, tensor in stored.items():
        if not tensor.isfinite().all():
            raise LiLiCorrError(f"The tensor {name} is not finite, so {folder} was not written.")
    with replacing(folder / "model.safetensors") as scratch:
        save_file(stored, scratch, {"format": "pt"})
    with replacing(folder / "config.json") as scratch:
        raw = public_config(config) | {"dtype": "bfloat16"}
        scratch.write_text(json.dumps(raw, indent=2) + "\n")
