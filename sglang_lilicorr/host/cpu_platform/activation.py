"""This module decides whether the CPU platform is active.

SGLang asks while it is still importing itself, so nothing of SGLang's is imported at the top.
"""

import os
from importlib.metadata import entry_points
from importlib.util import find_spec

import torch

from sglang_lilicorr.host import untested

PLATFORM = "sglang_lilicorr.host.cpu_platform.platform:PortableCpuPlatform"

_VENDOR_PACKAGES = ("torch_npu", "torch_musa", "habana_frameworks")


def is_needed() -> bool:
    """Tell whether to offer the platform, which is only where SGLang would have no device."""
    other_plugins = any(
        not entry.value.startswith("sglang_lilicorr.")
        for entry in entry_points(group="sglang.srt.platforms")
    )
    return untested.may_serve() and not other_plugins and not _sglang_has_a_device()


def _sglang_has_a_device() -> bool:
    return (
        os.getenv("SGLANG_USE_CPU_ENGINE") == "1"
        or torch.cuda.is_available()
        or torch.xpu.is_available()
        or torch.mps.is_available()
        or any(find_spec(package) for package in _VENDOR_PACKAGES)
    )


def is_active() -> bool:
    """Tell whether SGLang has chosen our platform."""
    from sglang.srt.platforms import current_platform

    return type(current_platform).__module__ == PLATFORM.partition(":")[0]


def register() -> None:
    """Set up this process for the platform, if SGLang has chosen it."""
    if is_active():
        from sglang_lilicorr.host.cpu_platform import defaults, setup

        setup.install()
        defaults.register()
