"""This check compares what we import, call, patch or override with the tested version's list.

Each version's list is the `signatures.txt` of its package in `compat`, and
`python -m tests.contract.test_signatures` writes it. A line holds a dotted name. A function or a
class also has its parameters there, and an optional parameter ends in "=".
"""

import inspect
import pkgutil
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path

from sglang_lilicorr import sglang_version
from sglang_lilicorr.host.contract import modules

_COMPAT = Path(__file__).parents[1] / "compat"
PINNED = _COMPAT / sglang_version.compat_package() / "signatures.txt"

# A line ends in one of these if SGLang calls our code in that place.
PATCHED = " patched"
OVERRIDDEN = " overridden"
# This ends a line with the bare name of a member of ours that no base class of SGLang's declares.
CALLED_BY_NAME = " called by name"


def line_of(name: str) -> str:
    """Describe the installed SGLang's object of this name, as a line of the list."""
    target = pkgutil.resolve_name(name)
    is_plain_class = inspect.isclass(target) and type(target) is not EnumType
    if not (inspect.isroutine(target) or is_plain_class):
        return name
    # Every default is printed as "=0", and then shortened to "=".
    parameters = map(_without_details, inspect.signature(target).parameters.values())
    return name + str(inspect.Signature(list(parameters))).replace("=0", "=")


def differences() -> Iterator[str]:
    """Yield a sentence for each pinned name that is gone or has other parameters."""
    for line in PINNED.read_text().splitlines():
        if line.endswith(CALLED_BY_NAME):
            member = line.removesuffix(CALLED_BY_NAME)
            if member not in modules.words_in_sglang():
                yield f"SGLang no longer calls {member}, which one of our classes defines."
            continue
        signature = line.removesuffix(PATCHED).removesuffix(OVERRIDDEN)
        name = _name_in(signature)
        if not modules.is_usable(name):
            continue
        try:
            installed = _parameters_in(line_of(name))
        except (AttributeError, ImportError):
            yield f"{name} is gone."
            continue
        calls_us = line.endswith((PATCHED, OVERRIDDEN))
        yield from _compare(name, _parameters_in(signature), installed, calls_us)


def _compare(name: str, old: list[str], new: list[str], calls_us: bool) -> Iterator[str]:
    """A new optional parameter counts only where SGLang calls our code, and could pass it to us."""
    lost = [parameter for parameter in old if parameter not in new]
    kept = [parameter for parameter in new if parameter in old]
    added = [parameter for parameter in new if parameter not in old]
    if not calls_us:
        added = [parameter for parameter in added if not _is_optional(parameter)]
    if lost:
        yield f"{name} no longer takes {_listed(lost)}."
    if added:
        yield f"{name} now takes {_listed(added)}."
    if not lost and kept != old:
        yield f"{name} takes its parameters in another order."


def _without_details(parameter: inspect.Parameter) -> inspect.Parameter:
    """Drop a parameter's annotation, and replace any default by 0."""
    default = parameter.empty if parameter.default is parameter.empty else 0
    return parameter.replace(annotation=parameter.empty, default=default)


def _name_in(signature: str) -> str:
    return signature.partition("(")[0]


def _parameters_in(signature: str) -> list[str]:
    listed = signature.partition("(")[2].removesuffix(")")
    return listed.split(", ") if listed else []


def _is_optional(parameter: str) -> bool:
    return parameter.endswith("=") or parameter.startswith("*")


def _listed(parameters: list[str]) -> str:
    return ", ".join(parameter.removesuffix("=") for parameter in parameters)
