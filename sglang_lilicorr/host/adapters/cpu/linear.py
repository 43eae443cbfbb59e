"""Linears and the LM head on oneDNN-packed weights."""

import logging
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from torch import Tensor, nn

logger = logging.getLogger(__name__)

_TYPICAL_ROWS = 16


class PackedMethod:
    """Stands in for a layer's unquantised method. The dense weight stays for its other readers."""

    def __init__(self, dense: Any, weight: Tensor) -> None:
        self._dense = dense
        self.pack(weight)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dense, name)

    def pack(self, weight: Tensor) -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        if "_packed" in vars(self):
            self._packed.copy_(packed)  # Captured graphs hold this very tensor.
        else:
            self._packed: Tensor = packed

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, bias, "none", [], "")


def pack_linears(model: Any) -> None:
    linears = [module for module in model.modules() if isinstance(module, LinearBase)]
    layers: list[Any] = list(filter(_is_dense_matrix, [*linears, getattr(model, "lm_head", None)]))
    if not all(_can_pack(layer.weight.dtype) for layer in layers):
        logger.warning("oneDNN cannot pack this dtype on this CPU. --dtype float32 may be faster.")
        return
    for layer in layers:
        layer.quant_method = PackedMethod(layer.quant_method, layer.weight)
    load_weights = model.load_weights

    def load_and_pack(*args: Any, **kwargs: Any) -> Any:
        """Weight updates write the dense weights."""
        result = load_weights(*args, **kwargs)
        for layer in layers:
            layer.quant_method.pack(layer.weight)
        return result

    model.load_weights = load_and_pack


def _is_dense_matrix(layer: Any) -> bool:
    method = type(getattr(layer, "quant_method", None))
    dense = method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    return dense and layer.weight.ndim == 2  # Some models keep convolutions in linear layers.


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32
