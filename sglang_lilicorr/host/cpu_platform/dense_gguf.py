"""Dequantises a GGUF model as it loads, because SGLang's GGUF kernels need a GPU."""

from collections.abc import Iterator
from pathlib import Path

from sglang.srt.configs.model_config import ModelConfig
from torch import Tensor

from sglang_lilicorr.checkpoint.gguf_read import dense, open_gguf
from sglang_lilicorr.host.patching import Original, patch

_DEQUANTISES = "SGLang can dequantise a GGUF model as it loads."


@patch("model_loader.loader._get_quantization_config", remove_when=_DEQUANTISES)
def _without_quantisation(original: Original, config: ModelConfig, *args: object) -> object:
    """SGLang would build GGUF layers, whose kernels need a GPU."""
    return None if config.quantization == "gguf" else original(config, *args)


@patch("model_loader.loader.GGUFModelLoader._get_weights_iterator", remove_when=_DEQUANTISES)
def _dequantised_weights(
    _original: Original, _loader: object, path: str, names: dict[str, str]
) -> Iterator[tuple[str, Tensor]]:
    """SGLang's GGUF loader yields quantised tensors, which unquantised layers cannot load."""
    for tensor in open_gguf(Path(path)).tensors:
        if tensor.name in names:
            yield names[tensor.name], dense(tensor)
