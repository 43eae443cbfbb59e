"""What differs between SGLang's versions, from the package for the installed one.

`v0_5` and `v1_0` have the same modules, with the same names in them. Each is imported on first use.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from sglang_lilicorr.host.compat import versions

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
    return import_module(f"{__package__}.{versions.package()}.{name}")
