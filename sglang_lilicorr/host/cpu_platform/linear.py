"""Runs linear layers and the LM head on our matrix multiplication, which copies no weights."""

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from torch import Tensor, nn

from sglang_lilicorr.kernels.linear import linear


class CpuMethod:
    """Replaces `apply` in a layer's unquantised `quant_method`, and delegates the rest to it.

    It is not a subclass, because in several places SGLang bypasses `apply` for instances of its
    unquantised methods and multiplies their weights itself.
    """

    def __init__(self, wrapped: object) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> object:
        return getattr(self._wrapped, name)

    def apply(self, layer: nn.Linear, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, bias)


def use_cpu_linear(model: nn.Module) -> None:
    """Give a `CpuMethod` to the LM head and every linear layer, unless it is quantised."""
    lm_head = getattr(model, "lm_head", None)
    for layer in model.modules():
        if (isinstance(layer, LinearBase) or layer is lm_head) and _is_dense_matrix(layer):
            vars(layer)["quant_method"] = CpuMethod(layer.quant_method)


def _is_dense_matrix(layer: nn.Module) -> bool:
    method = type(getattr(layer, "quant_method", None))
    is_dense = method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    # Some models keep convolutions in linear layers.
    return is_dense and isinstance(layer.weight, Tensor) and layer.weight.ndim == 2
