"""Reads a quantised drafter without expanding it, for kernels that take packed weights."""

from pathlib import Path

import torch

from sglang_lilicorr.checkpoint.canonical import Tensors, renamed
from sglang_lilicorr.checkpoint.gguf_read import is_gguf
from sglang_lilicorr.checkpoint.load import read_json, read_weights

_PACKED_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_SCHEME = "quantization_config"
_SCHEME_FILE = "hf_quant_config.json"


def packing_of(drafter: Path) -> dict[str, dict[str, object]]:
    """Return the JSON that describes the quantisation, by the name of the file that holds it."""
    if is_gguf(drafter):
        return {}
    folder = drafter if drafter.is_dir() else drafter.parent
    scheme = read_json(folder / "config.json").get(_SCHEME)
    files = {"config.json": {_SCHEME: scheme}} if scheme else {}
    if (folder / _SCHEME_FILE).exists():
        files[_SCHEME_FILE] = read_json(folder / _SCHEME_FILE)
    return files


def read_packed(drafter: Path) -> Tensors:
    """Return all tensors of the layers whose weight is quantised, under their public names."""
    if is_gguf(drafter):
        return {}
    tensors = renamed(read_weights(drafter), str(drafter))
    layers = {
        layer_of(name)
        for name, tensor in tensors.items()
        if tensor.dtype in _PACKED_DTYPES and name.endswith((".weight", ".weight_packed"))
    }
    return {name: tensor for name, tensor in tensors.items() if layer_of(name) in layers}


def layer_of(name: str) -> str:
    """Return the name of the module that a tensor belongs to."""
    return name.rpartition(".")[0]
