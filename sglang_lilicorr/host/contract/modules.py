"""Our modules that use the installed SGLang."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType

from sglang_lilicorr.host.compat import versions

_SUBJECTS = (
    "attention",
    "cpu_platform",
    "diffusion",
    "frontend",
    "launch",
    "output",
    "sampling",
    "scheduler",
    "speculative",
)
_LOOSE_MODULES = ("compat.ring", "hooks", "patches", "patching", "request_state")
_FLASH_ATTENTION = "sglang.srt.layers.attention.flashattention_backend"


@cache
def has_flash_attention() -> bool:
    """SGLang's module needs a GPU library. Where that is missing, no launch can use it."""
    try:
        importlib.import_module(_FLASH_ATTENTION)
    except ImportError as error:
        return (error.name or "").startswith("sglang.")
    return True


def is_usable(name: str) -> bool:
    return "flashattention" not in name.replace("_", "").lower() or has_flash_attention()


@cache
def _imported() -> dict[str, ModuleType | Exception]:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    names = [f"sglang_lilicorr.host.{name}" for name in _LOOSE_MODULES]
    for part in (*_SUBJECTS, f"compat.{versions.package()}"):
        package = importlib.import_module(f"sglang_lilicorr.host.{part}")
        names += (
            one.name for one in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        )
    found: dict[str, ModuleType | Exception] = {}
    for name in filter(is_usable, names):
        try:
            found[name] = importlib.import_module(name)
        except Exception as error:
            found[name] = error
    return found


def loaded() -> list[ModuleType]:
    return [one for one in _imported().values() if isinstance(one, ModuleType)]


def failures() -> list[str]:
    errors = (one for one in _imported().values() if isinstance(one, Exception))
    return [f"An import fails: {error!r}" for error in errors]
