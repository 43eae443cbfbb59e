"""Reports this machine's processor, and whether it has bfloat16 instructions."""

import platform
import re
from functools import cache
from pathlib import Path

import torch


@cache
def has_fast_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def processor_name() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()
