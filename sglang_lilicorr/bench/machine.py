"""What a run's figures were measured on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from sglang_lilicorr.kernels.hardware import processor_name

_PACKAGES = ("sglang-lilicorr", "sglang", "torch", "triton", "flashinfer-python")


def describe() -> dict[str, str]:
    cpu = f"{processor_name()}, {len(os.sched_getaffinity(0))} cores"
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    hardware = {"gpu": ", ".join(gpus) or "none", "cpu": cpu}
    versions = {name: version(name) for name in _PACKAGES}
    return hardware | {"python": platform.python_version()} | versions


def peak_memory(pid: int, device: str) -> int:
    """Bytes: the peaks of a server's processes, or all that is in use on the GPUs.

    Torch keeps the GPU memory that it has once needed, so the latter is a peak too.
    """
    if device == "cuda":
        return sum(map(torch.cuda.device_memory_used, range(torch.cuda.device_count())))
    server = psutil.Process(pid)
    texts = (Path(f"/proc/{p.pid}/status").read_text() for p in (server, *server.children(True)))
    return 1024 * sum(int(size) for text in texts for size in re.findall(r"VmHWM:\s*(\d+)", text))
