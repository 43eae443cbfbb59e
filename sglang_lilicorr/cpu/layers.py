"""A layer's small operators as one C++ kernel each.

The caller checks with `native.runs_natively` that the kernels take its tensors.
"""

from torch import Tensor

from sglang_lilicorr.kernels import native


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalise(x, None, None, weight, epsilon)


def add_and_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum itself, which is the next residual."""
    total = native.output(x.shape, x.dtype)
    residual = residual.expand_as(x).contiguous()
    return _normalise(x, residual, total, weight, epsilon), total


def _normalise(
    x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float
) -> Tensor:
    result = native.output(x.shape, x.dtype)
    flat, size = _by_token(x), len(weight)
    sizes = len(flat), flat.shape[1] // size, size, flat.stride(0), float(epsilon)
    native.launch("rms_norm", x.dtype, result, total, flat, residual, weight, *sizes)
    return result


def silu_and_mul(x: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    size = x.shape[-1] // 2
    result = native.output((*x.shape[:-1], size), x.dtype)
    native.launch("silu_and_mul", x.dtype, result, x.contiguous(), result.numel() // size, size)
    return result


def rotate(x: Tensor, positions: Tensor, table: Tensor, head_size: int, is_neox: bool) -> Tensor:
    """Rotary position embedding. A row of `table` has a position's cosines, and then its sines."""
    result = native.output(x.shape, x.dtype)
    flat = _by_token(x if len(x) == len(positions) else x.reshape(len(positions), -1))
    sizes = len(flat), flat.shape[1] // head_size, head_size, flat.stride(0)
    table_sizes = len(table), table.shape[1] // 2
    tensors = result, flat, native.longs(positions), table.contiguous()
    native.launch("rotate", x.dtype, *tensors, *sizes, *table_sizes, is_neox)
    return result


def store_rows(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`cache[slots] = rows`, for a contiguous cache."""
    size = cache.stride(0)
    flat = _by_token(rows).view(len(slots), size)
    sizes = len(slots), size, flat.stride(0), len(cache), size
    native.launch("store_rows", cache.dtype, cache, flat, native.longs(slots), *sizes)


def convolve_blocks(x: Tensor, changes: Tensor, weights: Tensor, block: int) -> Tensor:
    """DFlash's convolution of `x` [T, H] inside each block of so many tokens.

    A token's weights are `weights` [taps, H] plus its `changes` [T, taps, groups].
    """
    result = native.output(x.shape, x.dtype)
    flat = _by_token(changes)
    sizes = *x.shape, *changes.shape[1:], block, flat.stride(0)
    native.launch("convolve_blocks", x.dtype, result, x.contiguous(), flat, weights, *sizes)
    return result


def _by_token(x: Tensor) -> Tensor:
    """[tokens, the rest], with each row in one piece. It is a view wherever that is possible."""
    flat = x if x.ndim == 2 else x.reshape(len(x) if x.ndim > 1 else 1, -1)
    return flat if flat.stride(1) == 1 else flat.contiguous()
