"""A quantised drafter as it is stored, for a server whose kernels read it so."""

from pathlib import Path

import torch

from sglang_lilicorr.checkpoint.canonical import Tensors, renamed
from sglang_lilicorr.checkpoint.gguf_read import is_gguf
from sglang_lilicorr.checkpoint.load import read_json, read_weights

_PACKED = (torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_SCHEME, _SCHEME_FILE = "quantization_config", "hf_quant_config.json"


def packing_of(drafter: Path) -> dict[str, dict[str, object]]:
    """By file name, the keys that describe the quantisation."""
    if is_gguf(drafter):
        return {}
    folder = drafter if drafter.is_dir() else drafter.parent
    scheme, file = read_json(folder / "config.json").get(_SCHEME), folder / _SCHEME_FILE
    files = {"config.json": {_SCHEME: scheme}} if scheme else {}
    return files | ({_SCHEME_FILE: read_json(file)} if file.exists() else {})


def read_packed(drafter: Path) -> Tensors:
    """All tensors of the layers whose weight is quantised, under their public names."""
    if is_gguf(drafter):
        return {}
    tensors = renamed(read_weights(drafter), str(drafter))
    layers = {
        layer_of(name)
        for name, tensor in tensors.items()
        if tensor.dtype in _PACKED and name.endswith((".weight", ".weight_packed"))
    }
    return {name: tensor for name, tensor in tensors.items() if layer_of(name) in layers}


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]
