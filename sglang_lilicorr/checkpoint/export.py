"""Writes a drafter in the public format."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.locate import MASK_FILE
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.scratch import publish, scratch_for, scratch_of
from sglang_lilicorr.checkpoint.tensors import MASK_VECTOR, check_shapes, expected_shapes
from sglang_lilicorr.errors import LiLiCorrError

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"


def export_drafter(
    folder: Path, config: DrafterConfig, tensors: Mapping[str, Tensor], dtype: str = "bfloat16"
) -> None:
    """Write config.json and model.safetensors, whole or not at all.

    A new folder appears in one step. In one that exists, config.json comes last, and until then the
    folder is no drafter to any loader.
    """
    check_shapes(config, {name: tuple(t.shape) for name, t in tensors.items()}, str(folder))
    stored = {}
    for name, tensor in tensors.items():
        stored_dtype = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
        stored[name] = tensor.detach().to("cpu", stored_dtype, copy=True).contiguous()
        if not stored[name].isfinite().all():
            raise LiLiCorrError(
                f"The tensor {name} is not finite, so {folder} was not written. "
                "Check the weights for NaN, or choose a wider type if they overflow this one."
            )
    with scratch_for(folder) as scratch:
        public = public_config(config) | {"dtype": dtype}
        (scratch / _CONFIG).write_text(json.dumps(public, indent=2) + "\n")
        if config.has_mask_embedding:
            vector = {"mask_token_id": config.mask_token_id, "embedding": stored.pop(MASK_VECTOR)}
            with (scratch / MASK_FILE).open("wb") as file:
                torch.save(vector, file)
        save_file(stored, scratch / _WEIGHTS, {"format": "pt"})
        # safetensors makes files that only their owner can read.
        shutil.copymode(scratch / _CONFIG, scratch / _WEIGHTS)
        if folder.is_dir():
            _move_in(scratch, folder)
        else:
            publish(scratch, folder)


def _move_in(scratch: Path, folder: Path) -> None:
    """Replace the drafter's files in a folder that exists, with config.json last."""
    old_config = folder / _CONFIG
    if old_config.exists() and old_config.read_bytes() != (scratch / _CONFIG).read_bytes():
        # If we were killed half way, the old configuration would otherwise describe new weights.
        old_config.unlink()
    for name in (MASK_FILE, _WEIGHTS, _CONFIG):
        if (scratch / name).exists():
            publish(scratch / name, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def lossless_dtype(tensors: Mapping[str, Tensor]) -> str:
    """Return the name of the narrowest floating-point type that holds every value exactly."""
    floats = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    for name in ("bfloat16", "float16"):
        if all(torch.equal(t.to(getattr(torch, name)).to(t.dtype), t) for t in floats):
            return name
    return "float32"


def backbone_only(
    config: DrafterConfig, tensors: Mapping[str, Tensor]
) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """Return the drafter without its head, which leaves a plain DFlash drafter."""
    config = replace(
        config,
        head=None,
        selector_rank=0,
        selector_top_k=0,
        markov_rank=0,
        confidence_inputs=0,
        gru_hidden_dim=0,
        emb_dim=0,
    )
    return config, {name: tensors[name] for name in expected_shapes(config)}


def check_unused(path: Path) -> None:
    """Raise unless `path` is new, an empty folder, or a folder that a killed export was filling."""
    found = set(path.iterdir()) if path.is_dir() else set()
    if scratch_of(path) in found:
        found -= {scratch_of(path), path / MASK_FILE, path / _WEIGHTS}
    if path.is_file() or found:
        raise LiLiCorrError(f"{path} exists already. Name a new path, or remove it first.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LiLiCorrError(f"Cannot make {path} ({error.strerror}). Name another path.") from None
