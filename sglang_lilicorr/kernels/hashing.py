"""The hash behind SGLang's seeded sampling, so that a seed gives the same noise on any device."""

from torch import Tensor

_WORD = 0xFFFFFFFF


def murmur3(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """[n, m]: 32-bit MurmurHash3 of 16 bytes: a row's 64-bit seed, its position, and a column."""
    seeds, positions = seeds.long().unsqueeze(1), positions.long().unsqueeze(1)
    state = seeds.new_zeros(())
    for word in (seeds, seeds >> 32, positions, columns):
        word = (_rotate((word & _WORD) * 0xCC9E2D51 & _WORD, 15) * 0x1B873593) & _WORD
        state = _rotate(state ^ word, 13).mul_(5).add_(0xE6546B64).bitwise_and_(_WORD)
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state.bitwise_xor_(state >> shift).mul_(factor).bitwise_and_(_WORD)
    return state


def gumbel(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """[n, m], float64: the noise that SGLang makes of that hash."""
    uniforms = murmur3(seeds, positions, columns).double() / _WORD
    return uniforms.log_().clamp_(max=-(2.0**-32)).neg_().log_().neg_()


def _rotate(word: Tensor, bits: int) -> Tensor:
    """In place."""
    high = word >> (32 - bits)
    return word.bitwise_left_shift_(bits).bitwise_or_(high).bitwise_and_(_WORD)
