"""A drafter from a folder or the Hub. Only JSON and safetensors are ever opened."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.nvfp4 import dequantize
from sglang_lilicorr.checkpoint.parse import parse_config
from sglang_lilicorr.checkpoint.tensors import check_shapes
from sglang_lilicorr.errors import LiLiCorrError

_MASK_VECTOR = "mask_embedding.pt"
_DENSE = (torch.float32, torch.bfloat16, torch.float16)


def load_drafter(
    source: str | Path, revision: str | None = None
) -> tuple[DrafterConfig, dict[str, torch.Tensor]]:
    """The configuration and the dense tensors, under their public names, checked strictly."""
    folder = locate(source, revision)
    config = read_config(folder)
    return config, read_tensors(folder, config)


def locate(source: str | Path, revision: str | None = None) -> Path:
    """The drafter's folder, downloaded first if `source` is a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise LiLiCorrError(f"{source} is a file. Name the drafter's folder instead.")
    try:
        patterns = ["config.json", "*.safetensors", _MASK_VECTOR]
        return Path(snapshot_download(str(source), revision=revision, allow_patterns=patterns))
    except (HFValidationError, OSError) as error:
        raise LiLiCorrError(
            f"The drafter {source} is neither a folder nor a Hub model that can be downloaded. "
            f"Check the path or the id. The Hub client said: {error}"
        ) from None


def read_config(folder: Path) -> DrafterConfig:
    path = folder / "config.json"
    try:
        raw = json.loads(path.read_bytes(), object_pairs_hook=_unambiguous)
    except OSError as error:
        raise LiLiCorrError(
            f"{path} cannot be read ({error.strerror}). "
            "Name the folder that holds the drafter's config.json."
        ) from None
    except ValueError as error:
        raise LiLiCorrError(f"{path} is not valid JSON: {error}. Repair the file.") from None
    return parse_config(raw, str(path))


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:
            raise ValueError(f"it gives `{key}` twice, with different values")
    return values


def weight_files(folder: Path) -> list[Path]:
    if (folder / _MASK_VECTOR).exists():
        raise LiLiCorrError(
            f"{folder}: drafters with a {_MASK_VECTOR} are not supported. "
            "Serve this one with --speculative-algorithm DFLASH."
        )
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise LiLiCorrError(f"{folder} has no .safetensors file. Export the drafter as one.")
    return files


def read_tensors(folder: Path, config: DrafterConfig) -> dict[str, torch.Tensor]:
    stored: list[tuple[str, torch.Tensor]] = []
    for file in weight_files(folder):
        try:
            stored += load_file(file).items()
        except (SafetensorError, OSError) as error:
            raise LiLiCorrError(f"{file} cannot be read ({error}). Download it again.") from None
    return canonical_tensors(stored, config, str(folder))


def canonical_tensors(
    stored: Iterable[tuple[str, torch.Tensor]], config: DrafterConfig, source: str
) -> dict[str, torch.Tensor]:
    """Dense tensors under their public names: exactly those that `config` calls for."""
    tensors: dict[str, torch.Tensor] = {}
    for stored_name, tensor in stored:
        name = stored_name.removeprefix("model.")
        if name in tensors:
            raise LiLiCorrError(
                f"{source}: the tensor {name} is stored twice. "
                "Keep only one export's files in the folder."
            )
        tensors[name] = tensor
    tensors = dequantize(tensors, source)
    for name, tensor in tensors.items():
        if tensor.dtype not in _DENSE:
            raise LiLiCorrError(
                f"{source}: the tensor {name} is {tensor.dtype}. "
                "Export the drafter in bfloat16, float16, float32 or NVFP4."
            )
    check_shapes(config, {name: tuple(t.shape) for name, t in tensors.items()}, source)
    return tensors
