"""Builds our C++ kernels for this machine's CPU, and launches them with addresses and sizes.

A kernel's Python wrapper first asks `runs_natively`. If it does, the wrapper gets memory for the
results from `output`, and calls `launch`. Otherwise, as on a machine without a compiler, the
wrapper runs the kernel's torch twin.
"""

import ctypes
import hashlib
import logging
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from sglang_lilicorr.kernels.launch import kernel

logger = logging.getLogger(__name__)

Field: TypeAlias = Tensor | int | float | None
"""One member of a kernel's struct. A tensor stands for its address, and None for a null one."""
LATER = torch.empty(0, device="cpu")
"""In a `Series`, this placeholder stands for a tensor whose address changes from run to run."""

_HEADER_BYTES = 16
"""A launch begins with its kernel's address and the number of its fields."""
_SOURCES = Path(__file__).with_name("cpp")
_FLAGS = (
    "-std=c++17 -O3 -march=native -ffp-contract=fast -fno-strict-aliasing -fopenmp -shared -fPIC"
)
_DTYPES = (torch.float32, torch.bfloat16)
# These are the failures in the `Status` of library.cpp.
_ERRORS = {
    1: "a slot or a position that is out of range",
    2: "the wrong number of fields for its struct",
}


def on_native(tensor: Tensor) -> bool:
    """True if the tensor is on the CPU and the C++ kernels could be built."""
    return tensor.is_cpu and library() is not None


def runs_natively(first: Tensor, *others: Tensor | None) -> bool:
    """True if the C++ kernels can read these floating-point tensors.

    They must be on the CPU, be all float32 or all bfloat16, have contiguous rows, and need no
    gradient.
    """
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.dtype != first.dtype or not tensor.is_cpu or tensor.stride(-1) != 1:
            return False
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
    return first.dtype in _DTYPES and first.numel() > 0 and library() is not None


def longs(tensor: Tensor) -> Tensor:
    """Return integers as the kernels read them: contiguous, and in int64."""
    return tensor.long().contiguous()


@kernel
def output(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate memory for a kernel's result. In a graph, every replay gets the same address."""
    return torch.empty(shape, dtype=dtype, device="cpu")


@kernel
def launch(name: str, dtype: torch.dtype | None, *fields: Field) -> None:
    """Run the C++ kernel called `name`. `fields` are the members of its struct, in their order.

    `dtype` chooses the float32 or the bfloat16 variant, and is None for a kernel that has no
    variants.
    """
    run(encode(name, dtype, *fields))


def encode(name: str, dtype: torch.dtype | None, *fields: Field) -> bytes:
    """Pack a launch into the bytes that `run` takes. The caller must keep the tensors alive."""
    words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    layout = "".join(["d" if type(field) is float else "q" for field in fields])
    return struct.pack("qq" + layout, entry_point_address(name, dtype), len(words), *words)


class Series:
    """A sequence of launches that is encoded once, and then run in one call into C++."""

    def __init__(self) -> None:
        self._launches = bytearray()
        self._open_offsets: list[int] = []

    def add(self, name: str, dtype: torch.dtype | None, *fields: Field) -> None:
        """Append a launch. For each field that is `LATER`, `run` must be given a tensor."""
        start = len(self._launches) + _HEADER_BYTES
        self._open_offsets += [start + 8 * i for i, field in enumerate(fields) if field is LATER]
        self._launches += encode(name, dtype, *fields)

    def run(self, *tensors: Tensor) -> None:
        """Fill in the addresses of `tensors` for the `LATER` fields, in order, and launch."""
        for offset, tensor in zip(self._open_offsets, tensors, strict=True):
            struct.pack_into("q", self._launches, offset, tensor.data_ptr())
        run(bytes(self._launches))


def run(launches: bytes) -> None:
    """Run encoded launches, one after another, on torch's threads."""
    words = len(launches) // 8
    status = _entry_point("run")(launches, words, torch.get_num_threads())
    if status:
        raise RuntimeError(f"A CPU kernel was given {_ERRORS[status]}.")


@cache
def library() -> ctypes.CDLL | None:
    """Load the kernels, building them first if needed. Return None if they cannot be built."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_cached_or_built(Path(scratch))))
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels could not be built, so torch's slower operators take their place. "
            "Install g++ 11 or later, or name it in CXX. The cause: %s",
            getattr(error, "stderr", error),
        )
        return None


def _cached_or_built(scratch: Path) -> Path:
    """Return the path of the library for these sources, this compiler and this processor."""
    command = [*os.getenv("CXX", "g++").split(), *_FLAGS.split()]
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    cache_key = repr((command, sources, sorted(torch.cpu.get_capabilities().items())))
    name = f"kernels-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.so"
    cached = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "sglang-lilicorr", name)
    if cached.is_file():
        return cached
    built = scratch / name
    command += [str(_SOURCES / "library.cpp"), "-o", str(built)]
    subprocess.run(command, check=True, capture_output=True, text=True)
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        # A rename within one file system is atomic, so no other process loads half a library.
        with tempfile.TemporaryDirectory(dir=cached.parent) as staging:
            Path(shutil.copy(built, staging)).replace(cached)
    except OSError as error:
        logger.info("The CPU kernels were not cached. Set XDG_CACHE_HOME to keep them: %s", error)
        return built
    return cached


@cache
def _entry_point(name: str) -> "ctypes._NamedFuncPointer":
    return getattr(library(), name)


@cache
def entry_point_address(name: str, dtype: torch.dtype | None) -> int | None:
    """Return the address of a kernel's entry point, as `library.cpp` exports it."""
    suffix = "" if dtype is None else str(dtype).replace("torch.", "_")
    entry_point = _entry_point(f"launch_{name}{suffix}")
    return ctypes.cast(entry_point, ctypes.c_void_p).value
