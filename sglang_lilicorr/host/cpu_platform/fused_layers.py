"""Our C++ kernels in SGLang's small layers. What a kernel does not take runs in SGLang's torch."""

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
    """SGLang's registry goes by a layer's exact class, so the model's own classes are looked at."""
    forwards = {
        RMSNorm.forward_native: _rms_norm,
        SiluAndMul.forward_native: _silu_and_mul,
        RotaryEmbedding.forward_native: _rotate,
    }
    platform = current_platform.get_dispatch_key_name()
    for kind in {type(module) for module in model.modules()}:
        if forward := forwards.get(getattr(kind, "forward_native", None)):
            BaseFusedOp.register_oot_forward(kind, forward, platform)


def _rms_norm(
    norm: RMSNorm, x: Tensor, residual: Tensor | None = None, *more: object, **named: object
) -> Tensor | tuple[Tensor, Tensor]:
    is_usual = (
        x.shape[-1] == norm.hidden_size
        and norm.variance_size_override is None
        and norm.override_orig_dtype is None
        and not (norm.fp32_residual or norm.cast_x_before_out_mul)
    )
    if not (is_usual and _are_unset(more, named) and runs_natively(x, residual, norm.weight)):
        return norm.forward_native(x, residual, *more, **named)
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
    *more: object,
    **named: object,
) -> tuple[Tensor, Tensor]:
    table = rope.cos_sin_cache
    is_usual = positions.ndim == 1 and table.ndim == 2 and not hasattr(rope, "sin_cos_cache")
    if not (is_usual and _are_unset(more, named) and runs_natively(query, key, table)):
        return rope.forward_native(positions, query, key, *more, **named)
    settings = positions, table, rope.head_size, rope.is_neox_style
    return layers.rotate(query, *settings), layers.rotate(key, *settings)


def _are_unset(arguments: tuple[object, ...], named: dict[str, object]) -> bool:
    return all(value is None for value in (*arguments, *named.values()))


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
    """With SGLang's two torch operators, a graph would return to Python in each layer."""
    is_flat = k_cache.is_contiguous() and v_cache.is_contiguous()
    if is_flat and runs_natively(k, v, k_cache, v_cache):
        layers.store_rows(k_cache, slots, k)
        layers.store_rows(v_cache, slots, v)
    else:
        original(k, v, k_cache, v_cache, slots, *args, **kwargs)


@patch("models.dflash.DFlashAttention.kv_proj_only", remove_when=_ASKS)
def _project_kv(original: Original, attention: DFlashAttention, x: Tensor) -> tuple[Tensor, Tensor]:
    """With our product in the layer, SGLang would compute the queries too, and drop them."""
    qkv, first = attention.qkv_proj, attention.q_size
    if not isinstance(getattr(qkv, "quant_method", None), CpuMethod) or attention.v_scale:
        return original(attention, x)
    bias = None if qkv.bias is None else qkv.bias[first:]
    keys, values = linear(x, qkv.weight[first:], bias).chunk(2, dim=-1)
    return keys, values


@patch("models.dflash.DFlashGroupedConv._convolve", remove_when=_ASKS)
def _convolve(
    original: Original, conv: DFlashGroupedConv, x: Tensor, delta: Tensor, side: int
) -> Tensor:
    """In torch, each of a drafter's convolutions takes fifteen operators."""
    weights = conv.base_kernel[side]
    if x.ndim == 2 and runs_natively(x, delta, weights):
        return layers.convolve_blocks(x, delta, weights, conv.block_size)
    return original(conv, x, delta, side)
