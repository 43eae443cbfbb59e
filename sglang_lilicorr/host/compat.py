"""Our names in SGLang, and the version gate. This file must import under any SGLang."""

import sys
from importlib.metadata import version
from itertools import pairwise
from typing import NoReturn

from sglang_lilicorr.errors import LiLiCorrError

ALGORITHM = "LILICORR"
PORTABLE_BACKEND = "portable"
"""The CPU platform's attention."""
SUPPORTED_SGLANG = "0.5.23"
TESTED = {"0.5.23": "v0_5", "1.0.1": "v1_0"}


def package() -> str:
    return TESTED[version("sglang")]


def is_supported() -> bool:
    return version("sglang").partition("+")[0] in TESTED


def added_to_tools() -> dict[str, None]:
    """The keys that SGLang adds to each of a chat's tools."""
    return {"defer_loading": None} if package() == "v0_5" else {}


def is_ours(speculative_algorithm: str | None, dllm_algorithm: str | None) -> bool:
    if dllm_algorithm is None:
        return (speculative_algorithm or "").upper() == ALGORITHM
    from sglang.srt.dllm.algorithm import algo_name_to_cls

    return dllm_algorithm not in algo_name_to_cls


def refuse_when_selected() -> None:
    """Under another SGLang, make selecting one of our algorithms fail with the reason."""
    # SGLang swallows a plugin's Exception, and this path needs none of its interfaces.
    words = [word for argument in sys.argv for word in argument.split("=", 1)]
    for flag, value in pairwise(words):
        if flag == "--speculative-algorithm" and value.upper() == ALGORITHM:
            raise SystemExit(_message(ALGORITHM))
        if flag == "--dllm-algorithm" and value in _rule_names():
            raise SystemExit(_message(value))

    def refuse(_server_args: object) -> NoReturn:
        raise LiLiCorrError(_message(ALGORITHM))

    # For `sglang.Engine` and for configuration files.
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    SpeculativeAlgorithm.register(ALGORITHM, validate_server_args=refuse)(refuse)


def _rule_names() -> list[str]:
    import dllm_algorithms

    return dllm_algorithms.names()


def _message(algorithm: str) -> str:
    return (
        f"{algorithm} needs SGLang {SUPPORTED_SGLANG}, but {version('sglang')} is installed. "
        f"Run: pip install sglang=={SUPPORTED_SGLANG}"
    )
