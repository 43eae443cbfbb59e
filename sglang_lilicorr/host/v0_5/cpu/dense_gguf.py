"""A GGUF model, expanded at load. SGLang's GGUF kernels need a GPU."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from sglang_lilicorr.checkpoint.gguf_read import dense, open_gguf


def without_quantisation(original: Callable[..., Any], config: Any, *args: Any) -> Any:
    return None if config.quantization == "gguf" else original(config, *args)


def weights(_loader: Any, path: str, names: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    for tensor in open_gguf(Path(path)).tensors:
        if tensor.name in names:
            yield names[tensor.name], dense(tensor)
