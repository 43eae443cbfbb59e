"""Runs SGLang's norms, activations, RoPE and KV store on our C++ kernels.

An input or an option that a kernel does not support falls back to SGLang's torch code.
"""

from sglang.kernels.fused_op import BaseFusedOp
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.models.dflash import DFlashAttention, DFlashGroupedConv
from sglang.srt.platforms import current_platform
from torch import Tensor, nn

from sglang_lilicorr.cpu import layers
from sglang_lilicorr.host.cpu_platform.linear import CpuMethod
from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.linear import linear
from sglang_lilicorr.kernels.native import runs_natively

_ASKS = "SGLang asks the platform for this kernel."


def register(model: nn.Module) -> None:
    """Register our forward for each class in `model` that uses one of three torch forwards.

    SGLang's registry matches a layer's exact class, so every subclass needs its own entry.
    """
    forwards = {
        RMSNorm.forward_native: _rms_norm,
        SiluAndMul.forward_native: _silu_and_mul,
        RotaryEmbedding.forward_native: _rotate,
    }
    platform = current_platform.get_dispatch_key_name()
    for layer_class in {type(module) for module in model.modules()}:
        if forward := forwards.get(getattr(layer_class, "forward_native", None)):
            BaseFusedOp.register_oot_forward(layer_class, forward, platform)


def _rms_norm(
    norm: RMSNorm, x: Tensor, residual: Tensor | None = None, *args: object, **kwargs: object
) -> Tensor | tuple[Tensor, Tensor]:
    is_supported = (
        x.shape[-1] == norm.hidden_size
        and norm.variance_size_override is None
        and norm.override_orig_dtype is None
        and not (norm.fp32_residual or norm.cast_x_before_out_mul)
        and _are_unset(args, kwargs)
    )
    if not (is_supported and runs_natively(x, residual, norm.weight)):
        return norm.forward_native(x, residual, *args, **kwargs)
    if residual is None:
        return layers.rms_norm(x, norm.weight, norm.variance_epsilon)
    return layers.add_and_rms_norm(x, residual, norm.weight, norm.variance_epsilon)


def _silu_and_mul(activation: SiluAndMul, x: Tensor) -> Tensor:
    return layers.silu_and_mul(x) if runs_natively(x) else activation.forward_native(x)


def _rotate(
    rope: RotaryEmbedding,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    table = rope.cos_sin_cache
    is_supported = positions.ndim == 1 and table.ndim == 2 and not hasattr(rope, "sin_cos_cache")
    if not (is_supported and _are_unset(args, kwargs) and runs_natively(query, key, table)):
        return rope.forward_native(positions, query, key, *args, **kwargs)
    query = layers.rotate(query, positions, table, rope.head_size, rope.is_neox_style)
    key = layers.rotate(key, positions, table, rope.head_size, rope.is_neox_style)
    return query, key


def _are_unset(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return all(value is None for value in (*args, *kwargs.values()))


@patch("mem_cache.memory_pool._set_kv_buffer_impl", remove_when=_ASKS)
def _store_kv(
    original: Original,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *args: object,
    **kwargs: object,
) -> None:
    """SGLang stores KV with torch operators, so a replay would return to Python in each layer."""
    is_contiguous = k_cache.is_contiguous() and v_cache.is_contiguous()
    if is_contiguous and runs_natively(k, v, k_cache, v_cache):
        layers.store_rows(k_cache, slots, k)
        layers.store_rows(v_cache, slots, v)
    else:
        original(k, v, k_cache, v_cache, slots, *args, **kwargs)


@patch("models.dflash.DFlashAttention.kv_proj_only", remove_when=_ASKS)
def _project_kv(original: Original, attention: DFlashAttention, x: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang skips the queries only in layers with its own linear method, which we have replaced.

    It would therefore project the queries too, and then drop them.
    """
    qkv = attention.qkv_proj
    if not isinstance(getattr(qkv, "quant_method", None), CpuMethod) or attention.v_scale:
        return original(attention, x)
    kv_start = attention.q_size
    bias = None if qkv.bias is None else qkv.bias[kv_start:]
    keys, values = linear(x, qkv.weight[kv_start:], bias).chunk(2, dim=-1)
    return keys, values


@patch("models.dflash.DFlashGroupedConv._convolve", remove_when=_ASKS)
def _convolve(
    original: Original, conv: DFlashGroupedConv, x: Tensor, delta: Tensor, side: int
) -> Tensor:
    """SGLang's torch code takes fifteen operators for each of a drafter's convolutions."""
    weights = conv.base_kernel[side]
    if x.ndim == 2 and runs_natively(x, delta, weights):
        return layers.convolve_blocks(x, delta, weights, conv.block_size)
    return original(conv, x, delta, side)
