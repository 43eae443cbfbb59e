"""Our names in SGLang, and which version is installed. This file must import under any SGLang."""

from functools import cache
from importlib.metadata import version

ALGORITHM = "LILICORR"
PORTABLE_BACKEND = "portable"
"""The CPU platform's attention."""
TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}
"""Each version with the package in `host` that holds what is particular to it."""


@cache
def installed_version() -> str:
    return version("sglang").partition("+")[0]


def package() -> str:
    """An untested version gets that of its own series."""
    own = installed_version()
    return TESTED.get(own, "v0_5" if own.startswith("0.") else "v1_0")


def added_to_tools() -> dict[str, None]:
    """The keys that SGLang adds to each of a chat's tools."""
    return {"defer_loading": None} if package() == "v0_5" else {}


def is_ours(speculative_algorithm: str | None, dllm_algorithm: str | None) -> bool:
    if dllm_algorithm is None:
        return (speculative_algorithm or "").upper() == ALGORITHM
    from sglang.srt.dllm.algorithm import algo_name_to_cls

    return dllm_algorithm not in algo_name_to_cls
