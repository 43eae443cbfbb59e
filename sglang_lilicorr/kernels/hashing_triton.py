"""`kernels.hashing` and the Gumbel noise of a hash, for other Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One round of MurmurHash3, on 32 bits held in 64."""
    word = ((word & 0xFFFFFFFF) * 0xCC9E2D51) & 0xFFFFFFFF
    word = (((word << 15) | (word >> 17)) * 0x1B873593) & 0xFFFFFFFF
    state ^= word
    return (((state << 13) | (state >> 19)) * 5 + 0xE6546B64) & 0xFFFFFFFF


@triton.jit
def start_hash(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    state = _absorb(_absorb(tl.zeros([], tl.int64), seed), seed >> 32)
    return _absorb(state, position.to(tl.int64))


@triton.jit
def hash_of(state: tl.tensor, columns: tl.tensor) -> tl.tensor:
    state = _absorb(state, columns.to(tl.int64)) ^ 16
    state = ((state ^ (state >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    state = ((state ^ (state >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return state ^ (state >> 16)


@triton.jit
def gumbel(hashed: tl.tensor) -> tl.tensor:
    whole = tl.full([], 0xFFFFFFFF, tl.int64).to(tl.float64)
    return -tl.log(tl.maximum(-tl.log(hashed.to(tl.float64) / whole), 1 / (whole + 1)))
