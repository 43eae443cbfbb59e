"""Our C++ kernels for a CPU: built once for this machine, and launched with addresses and sizes.

A wrapper asks `runs_natively`, gets its results' memory from `output`, and calls `launch`. Where
the answer is no, as it is without a compiler, the wrapper's torch twin runs.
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
"""In a `Series`, it stands for a tensor whose address changes from run to run."""

_HEADER_BYTES = 16
"""A launch begins with its kernel's address and the number of its fields."""
_SOURCES = Path(__file__).with_name("cpp")
_FLAGS = (
    "-std=c++17 -O3 -march=native -ffp-contract=fast -fno-strict-aliasing -fopenmp -shared -fPIC"
)
_DTYPES = (torch.float32, torch.bfloat16)
_ERRORS = {
    1: "a slot or a position that is out of range",
    2: "another number of fields than its struct has",
}


def on_native(tensor: Tensor) -> bool:
    """True if the tensor is on a CPU that has the kernels."""
    return tensor.is_cpu and library() is not None


def runs_natively(first: Tensor, *others: Tensor | None) -> bool:
    """True if the kernels can read these tensors, which must share one of their number types."""
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.dtype != first.dtype or not tensor.is_cpu or tensor.stride(-1) != 1:
            return False
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
    return first.dtype in _DTYPES and first.numel() > 0 and library() is not None


def longs(tensor: Tensor) -> Tensor:
    """Whole numbers as the kernels read them."""
    return tensor.long().contiguous()


@kernel
def output(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory for a kernel's result. In a graph, it has the same address in every replay."""
    return torch.empty(shape, dtype=dtype, device="cpu")


@kernel
def launch(name: str, dtype: torch.dtype | None, *fields: Field) -> None:
    """Run the kernel of this name on the members of its struct, in their order.

    `dtype` chooses among a kernel's number types, if it has several.
    """
    run(encode(name, dtype, *fields))


def encode(name: str, dtype: torch.dtype | None, *fields: Field) -> bytes:
    """A launch as `run` takes it. The caller keeps the tensors alive."""
    words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    layout = "".join(["d" if type(field) is float else "q" for field in fields])
    return struct.pack("qq" + layout, entry_point_address(name, dtype), len(words), *words)


class Series:
    """Launches that are encoded once, and run in one call."""

    def __init__(self) -> None:
        self._launches = bytearray()
        self._open_offsets: list[int] = []

    def add(self, name: str, dtype: torch.dtype | None, *fields: Field) -> None:
        """A field that is `LATER` takes the address of the next tensor that `run` is given."""
        start = len(self._launches) + _HEADER_BYTES
        self._open_offsets += [start + 8 * i for i, field in enumerate(fields) if field is LATER]
        self._launches += encode(name, dtype, *fields)

    def run(self, *tensors: Tensor) -> None:
        for offset, tensor in zip(self._open_offsets, tensors, strict=True):
            struct.pack_into("q", self._launches, offset, tensor.data_ptr())
        run(bytes(self._launches))


def run(launches: bytes) -> None:
    """Run encoded launches, one after another, on torch's threads."""
    if status := _entry_point("run")(launches, len(launches) // 8, torch.get_num_threads()):
        raise RuntimeError(f"A CPU kernel was given {_ERRORS[status]}.")


@cache
def library() -> ctypes.CDLL | None:
    """None if it cannot be built."""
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
    """The library for these sources, this compiler and this processor."""
    command = [*os.getenv("CXX", "g++").split(), *_FLAGS.split()]
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    facts = repr((command, sources, sorted(torch.cpu.get_capabilities().items())))
    name = f"kernels-{hashlib.sha256(facts.encode()).hexdigest()[:16]}.so"
    cached = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "sglang-lilicorr", name)
    if cached.is_file():
        return cached
    built = scratch / name
    command += [str(_SOURCES / "library.cpp"), "-o", str(built)]
    subprocess.run(command, check=True, capture_output=True, text=True)
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as beside:
            Path(shutil.copy(built, beside)).replace(cached)
    except OSError as error:
        logger.info("The CPU kernels were not cached. Set XDG_CACHE_HOME to keep them: %s", error)
        return built
    return cached


@cache
def _entry_point(name: str) -> "ctypes._NamedFuncPointer":
    return getattr(library(), name)


@cache
def entry_point_address(name: str, dtype: torch.dtype | None) -> int | None:
    suffix = "" if dtype is None else str(dtype).replace("torch.", "_")
    entry_point = _entry_point(f"launch_{name}{suffix}")
    return ctypes.cast(entry_point, ctypes.c_void_p).value
