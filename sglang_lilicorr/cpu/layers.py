"""Launches the C++ kernels for a transformer layer's small operators.

The caller must check with `native.runs_natively` that the kernels can read its tensors.
"""

from torch import Tensor

from sglang_lilicorr.kernels import native


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalise `x` in pieces as long as `weight`: whole rows, or each head of a row."""
    return _normalise(x, None, None, weight, epsilon)


def add_and_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the normalised `x + residual`, and that sum itself, which is the next residual."""
    total = native.output(x.shape, x.dtype)
    residual = residual.expand_as(x).contiguous()
    return _normalise(x, residual, total, weight, epsilon), total


def _normalise(
    x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float
) -> Tensor:
    result = native.output(x.shape, x.dtype)
    flat = _as_rows(x)
    size = len(weight)
    heads = flat.shape[1] // size
    sizes = len(flat), heads, size, flat.stride(0), float(epsilon)
    native.launch("rms_norm", x.dtype, result, total, flat, residual, weight, *sizes)
    return result


def silu_and_mul(x: Tensor) -> Tensor:
    """Return the SiLU of each row's first half, times its second half."""
    size = x.shape[-1] // 2
    result = native.output((*x.shape[:-1], size), x.dtype)
    native.launch("silu_and_mul", x.dtype, result, x.contiguous(), result.numel() // size, size)
    return result


def rotate(x: Tensor, positions: Tensor, table: Tensor, head_size: int, is_neox: bool) -> Tensor:
    """Apply RoPE. Each row of `table` holds one position's cosines, and then its sines."""
    result = native.output(x.shape, x.dtype)
    flat = _as_rows(x if len(x) == len(positions) else x.reshape(len(positions), -1))
    heads = flat.shape[1] // head_size
    sizes = len(flat), heads, head_size, flat.stride(0)
    table_sizes = len(table), table.shape[1] // 2
    tensors = result, flat, native.longs(positions), table.contiguous()
    native.launch("rotate", x.dtype, *tensors, *sizes, *table_sizes, is_neox)
    return result


def store_rows(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Do `cache[slots] = rows`, for a contiguous cache."""
    size = cache.stride(0)
    flat = _as_rows(rows).view(len(slots), size)
    sizes = len(slots), size, flat.stride(0), len(cache), size
    native.launch("store_rows", cache.dtype, cache, flat, native.longs(slots), *sizes)


def convolve_blocks(x: Tensor, changes: Tensor, weights: Tensor, block: int) -> Tensor:
    """Apply DFlash's causal convolution to `x` [T, H], inside each block of `block` tokens.

    A token's weights are `weights` [taps, H] plus its `changes` [T, taps, groups].
    """
    result = native.output(x.shape, x.dtype)
    flat = _as_rows(changes)
    sizes = *x.shape, *changes.shape[1:], block, flat.stride(0)
    native.launch("convolve_blocks", x.dtype, result, x.contiguous(), flat, weights, *sizes)
    return result


def _as_rows(x: Tensor) -> Tensor:
    """Return `x` as [tokens, features] with contiguous rows, without a copy where possible."""
    flat = x if x.ndim == 2 else x.reshape(len(x) if x.ndim > 1 else 1, -1)
    return flat if flat.stride(1) == 1 else flat.contiguous()
