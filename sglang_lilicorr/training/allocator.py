"""Stops the C library from handing freed tensors' memory back to the system.

By default glibc unmaps each large block when it is freed, so that every step has to fault its
activations in again. On a virtual machine, that took a fifth of the time.
"""

import ctypes
import platform

# These are the numbers of two of mallopt's parameters, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_REUSED_BLOCK = 32 << 20
"""This is the most that glibc allows."""
_KEPT_BYTES = 1 << 30


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
