"""Decides which of the drafter's linear layers stay quantised, on SGLang's kernels."""

import copy
import re

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import nn

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.packed import layer_of

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
"""The layers that SGLang fuses, each with its parts in a checkpoint."""


class Packing:
    """Chooses each linear layer's quantisation method, and then the tensors that it loads.

    A layer stays *packed*, which is to say quantised, if all its parts are stored that way and
    SGLang has a method for it. Any other layer loads dequantised weights. With `quantises_at_load`,
    SGLang quantises those as it loads them.
    """

    def __init__(
        self, scheme: QuantizationConfig, stored: Tensors, quantises_at_load: bool
    ) -> None:
        self._scheme = scheme
        self._stored = stored
        self._quantises_at_load = quantises_at_load
        self._stored_layers = {layer_of(name) for name in stored}
        self.layers: set[str] = set()
        # SGLang builds the model from this copy, and so asks us for each layer's method.
        self.config = copy.copy(scheme)
        self.config.get_quant_method = self._method_of

    def for_loading(self, dense: Tensors) -> Tensors:
        """Return `dense`, with the tensors of the packed layers replaced by the stored ones."""
        packed = {
            name: tensor
            for name, tensor in self._stored.items()
            if _fused_layer_of(name) in self.layers
        }
        replaced = {_fused_layer_of(name) for name in packed}
        kept = {
            name: tensor for name, tensor in dense.items() if _fused_layer_of(name) not in replaced
        }
        return kept | packed

    def _method_of(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase):
            return None
        owner, _, name = prefix.rpartition(".")
        parts = {f"{owner}.{part}" for part in FUSED.get(name, ())} or {prefix}
        method = None
        if self._quantises_at_load or prefix in self._stored_layers or parts <= self._stored_layers:
            method = self._scheme.get_quant_method(layer, prefix=prefix)
        if method is None or isinstance(method, UnquantizedLinearMethod):
            return UnquantizedLinearMethod()
        self.layers.add(prefix)
        return method


def _fused_layer_of(tensor_name: str) -> str:
    """Return the name of the layer in SGLang's model that loads this tensor."""
    layer = layer_of(tensor_name)
    for whole, parts in FUSED.items():
        layer = re.sub(rf"\.({'|'.join(parts)})$", f".{whole}", layer)
    return layer
