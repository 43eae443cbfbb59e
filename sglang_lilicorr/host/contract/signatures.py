"""The parameters of what we import, patch or call. `tests/contract` keeps each version's list."""

import inspect
import pkgutil
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path

from sglang_lilicorr.host.compat import versions
from sglang_lilicorr.host.contract import modules

PINNED = Path(__file__).parents[1] / "compat" / versions.package() / "signatures.txt"
"""A line for each name. A function or a class has its parameters; an optional one ends in "="."""
PATCHED = " patched"


def line_of(name: str, is_patched: bool) -> str:
    target, parameters = pkgutil.resolve_name(name), ""
    if inspect.isroutine(target) or (inspect.isclass(target) and type(target) is not EnumType):
        bare = [
            one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else 0)
            for one in inspect.signature(target).parameters.values()
        ]
        parameters = str(inspect.Signature(bare)).replace("=0", "=")
    return name + parameters + PATCHED * is_patched


def differences() -> Iterator[str]:
    """A new optional parameter counts only where we patch, since SGLang would hand it to us."""
    for line in PINNED.read_text().splitlines():
        is_patched, line = line.endswith(PATCHED), line.removesuffix(PATCHED)
        if not modules.is_usable(name := line.partition("(")[0]):
            continue
        try:
            old, new = _parameters(line), _parameters(line_of(name, is_patched=False))
        except (AttributeError, ImportError):
            yield f"{name} is gone."
            continue
        added = [one for one in new if one not in old and (is_patched or not _is_optional(one))]
        if lost := [one for one in old if one not in new]:
            yield f"{name} no longer takes {_listed(lost)}."
        if added:
            yield f"{name} now takes {_listed(added)}."
        if not lost and [one for one in new if one in old] != old:
            yield f"{name} takes its parameters in another order."


def _parameters(line: str) -> list[str]:
    return [one for one in line.partition("(")[2].removesuffix(")").split(", ") if one]


def _is_optional(parameter: str) -> bool:
    return parameter.endswith("=") or parameter.startswith("*")


def _listed(parameters: list[str]) -> str:
    return ", ".join(one.removesuffix("=") for one in parameters)
