"""A GGUF model, expanded at load. SGLang's GGUF kernels need a GPU."""

from collections.abc import Iterator
from pathlib import Path

from sglang.srt.configs.model_config import ModelConfig
from torch import Tensor

from sglang_lilicorr.checkpoint.gguf_read import dense, open_gguf
from sglang_lilicorr.host.patching import Original, patch


@patch(
    "model_loader.loader._get_quantization_config", remove_when="SGLang can expand a GGUF model."
)
def _without_quantisation(original: Original, config: ModelConfig, *args: object) -> object:
    """SGLang would build GGUF layers, whose kernels need a GPU."""
    return None if config.quantization == "gguf" else original(config, *args)


@patch(
    "model_loader.loader.GGUFModelLoader._get_weights_iterator",
    remove_when="SGLang can expand a GGUF model.",
)
def _weights(
    _original: Original, _loader: object, path: str, names: dict[str, str]
) -> Iterator[tuple[str, Tensor]]:
    """SGLang's loader yields the tensors still packed."""
    for tensor in open_gguf(Path(path)).tensors:
        if tensor.name in names:
            yield names[tensor.name], dense(tensor)
