"""Linear layers and the LM head on our product, which reads the weights where they are."""

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from torch import Tensor, nn

from sglang_lilicorr.kernels.linear import linear


class CpuMethod:
    """Stands in for a layer's unquantised method.

    It is no subclass, since SGLang multiplies the weights of those itself in several places.
    """

    def __init__(self, dense: object) -> None:
        self._dense = dense

    def __getattr__(self, name: str) -> object:
        return getattr(self._dense, name)

    def apply(self, layer: nn.Linear, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, bias)


def use_cpu_linear(model: nn.Module) -> None:
    lm_head = getattr(model, "lm_head", None)
    for layer in model.modules():
        if (isinstance(layer, LinearBase) or layer is lm_head) and _is_dense_matrix(layer):
            vars(layer)["quant_method"] = CpuMethod(layer.quant_method)


def _is_dense_matrix(layer: nn.Module) -> bool:
    method = type(getattr(layer, "quant_method", None))
    is_dense = method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    # Some models keep convolutions in linear layers.
    return is_dense and isinstance(layer.weight, Tensor) and layer.weight.ndim == 2
