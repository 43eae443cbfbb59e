"""Writing a drafter in the public format."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.locate import MASK_FILE
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.replace import replacing
from sglang_lilicorr.checkpoint.tensors import MASK_VECTOR, check_shapes, expected_shapes
from sglang_lilicorr.errors import LiLiCorrError


def export_drafter(
    folder: Path, config: DrafterConfig, tensors: Mapping[str, Tensor], dtype: str = "bfloat16"
) -> None:
    """Write config.json and model.safetensors. No file is ever left half written."""
    check_shapes(config, {name: tuple(t.shape) for name, t in tensors.items()}, str(folder))
    stored = {}
    for name, tensor in tensors.items():
        kind = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
        stored[name] = tensor.detach().to("cpu", kind, copy=True).contiguous()
        if not stored[name].isfinite().all():
            raise LiLiCorrError(f"The tensor {name} is not finite, so {folder} was not written.")
    if config.has_mask_embedding:
        with replacing(folder / MASK_FILE) as scratch:
            vector = {"mask_token_id": config.mask_token_id, "embedding": stored.pop(MASK_VECTOR)}
            torch.save(vector, scratch)
    with replacing(folder / "model.safetensors") as scratch:
        save_file(stored, scratch, {"format": "pt"})
    with replacing(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(public_config(config) | {"dtype": dtype}, indent=2) + "\n")


def lossless_dtype(tensors: Mapping[str, Tensor]) -> str:
    """The narrowest type that holds every value."""
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    for name in ("bfloat16", "float16"):
        if all(torch.equal(t.to(getattr(torch, name)).to(t.dtype), t) for t in floats):
            return name
    return "float32"


def backbone_only(
    config: DrafterConfig, tensors: Mapping[str, Tensor]
) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """The plain DFlash drafter inside any other."""
    config = replace(config, head=None, selector_rank=0, selector_top_k=0, markov_rank=0)
    config = replace(config, confidence_inputs=0, gru_hidden_dim=0, emb_dim=0)
    return config, {name: tensors[name] for name in expected_shapes(config)}


def check_unused(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise LiLiCorrError(f"{path} exists already. Name a new path, or remove it first.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LiLiCorrError(f"Cannot make {path} ({error.strerror}). Name another.") from None
