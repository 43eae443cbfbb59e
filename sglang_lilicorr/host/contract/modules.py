"""This module imports every module of ours that uses SGLang, and reads both sides' source."""

import ast
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from sglang_lilicorr import host, sglang_version

_FLASH_ATTENTION = "sglang.srt.layers.attention.flashattention_backend"


@cache
def has_flash_attention() -> bool:
    """Tell whether the GPU library that SGLang's FlashAttention backend needs is installed.

    If a module of SGLang's own is missing instead, that is a difference, and must be reported.
    """
    try:
        importlib.import_module(_FLASH_ATTENTION)
    except ImportError as error:
        return (error.name or "").startswith("sglang.")
    return True


def is_usable(name: str) -> bool:
    """Tell whether any launch on this machine could use the module or object of this name."""
    return "flashattention" not in name.replace("_", "").lower() or has_flash_attention()


def loaded() -> list[ModuleType]:
    return [module for module in _imported().values() if isinstance(module, ModuleType)]


def failures() -> list[str]:
    errors = (error for error in _imported().values() if isinstance(error, Exception))
    return [f"An import fails: {error!r}" for error in errors]


def attribute_nodes() -> Iterator[ast.Attribute]:
    """Yield every `object.name` in the source of the loaded modules."""
    for module in loaded():
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Attribute):
                yield node


@cache
def words_in_sglang() -> frozenset[str]:
    """Return every word in SGLang's runtime. Of its many models, only the drafter's counts."""
    words: set[str] = set()
    spec = find_spec("sglang.srt")
    for folder in (spec and spec.submodule_search_locations) or ():
        for file in Path(folder).rglob("*.py"):
            if "models" not in file.relative_to(folder).parts or file.name == "dflash.py":
                words.update(re.findall(r"\w+", file.read_text()))
    return frozenset(words)


@cache
def _imported() -> dict[str, ModuleType | Exception]:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    outcomes: dict[str, ModuleType | Exception] = {}
    for found in pkgutil.walk_packages(host.__path__, f"{host.__name__}."):
        if _is_checked(found.name) and is_usable(found.name):
            try:
                outcomes[found.name] = importlib.import_module(found.name)
            except Exception as error:
                outcomes[found.name] = error
    return outcomes


def _is_checked(name: str) -> bool:
    """The checks themselves are left out, and so are the other versions' packages."""
    other_versions = set(sglang_version.TESTED.values()) - {sglang_version.compat_package()}
    return not set(name.split(".")) & {"contract", *other_versions}
