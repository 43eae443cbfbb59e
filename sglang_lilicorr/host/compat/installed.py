"""This module stands for `v0_5` or `v1_0`, whichever fits the installed SGLang.

Both packages have the modules below, with the same names in them. Each is imported on first use.
A version's patches are not here: `host.patches` lists them.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from sglang_lilicorr import sglang_version

if TYPE_CHECKING:
    from sglang_lilicorr.host.compat.v1_0 import (
        draft_ring,
        flags,
        flash_attention,
        names,
        pools,
        sampling,
        scheduling,
    )

__all__ = [
    "draft_ring",
    "flags",
    "flash_attention",
    "names",
    "pools",
    "sampling",
    "scheduling",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return import_module(f"{__package__}.{sglang_version.compat_package()}.{name}")
