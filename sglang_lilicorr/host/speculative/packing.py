"""Which of the drafter's linear layers run on SGLang's quantised kernels, and what they load."""

import copy
import re

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import nn

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.packed import layer_of

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class Packing:
    """A layer stays packed if all its parts are stored so, and SGLang has a method for it.

    Any other gets expanded weights. With `is_at_load`, SGLang quantises those itself.
    """

    def __init__(self, scheme: QuantizationConfig, stored: Tensors, is_at_load: bool) -> None:
        self._scheme, self._stored, self._is_at_load = scheme, stored, is_at_load
        self._available = {*map(layer_of, stored)}
        self.layers: set[str] = set()
        self.config = copy.copy(scheme)
        self.config.get_quant_method = self._method_of

    def for_loading(self, dense: Tensors) -> Tensors:
        packed = {n: t for n, t in self._stored.items() if _fused(layer_of(n)) in self.layers}
        replaced = {_fused(layer_of(name)) for name in packed}
        return {n: t for n, t in dense.items() if _fused(layer_of(n)) not in replaced} | packed

    def _method_of(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase):
            return None
        owner, _, name = prefix.rpartition(".")
        parts = {f"{owner}.{part}" for part in FUSED.get(name, ())} or {prefix}
        method = None
        if self._is_at_load or prefix in self._available or parts <= self._available:
            method = self._scheme.get_quant_method(layer, prefix=prefix)
        if method is None or isinstance(method, UnquantizedLinearMethod):
            return UnquantizedLinearMethod()
        self.layers.add(prefix)
        return method


def _fused(layer: str) -> str:
    for whole, parts in FUSED.items():
        layer = re.sub(rf"\.({'|'.join(parts)})$", f".{whole}", layer)
    return layer
