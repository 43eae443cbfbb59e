"""This module tells which version of SGLang is installed, without importing SGLang."""

from functools import cache
from importlib.metadata import version

TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each tested version, with the package in `host/compat` that holds what is particular to it."""


@cache
def installed_version() -> str:
    return version("sglang").partition("+")[0]


def compat_package() -> str:
    """Name the installed version's package. An untested version gets that of its series."""
    installed = installed_version()
    return TESTED.get(installed, "v0_5" if installed.startswith("0.") else "v1_0")


def added_to_tools() -> dict[str, None]:
    """Return the keys that SGLang adds to each of a chat's tools before it fills the template."""
    return {"defer_loading": None} if compat_package() == "v0_5" else {}
