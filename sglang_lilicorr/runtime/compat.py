"""The version gate. This file must import under any SGLang."""

import sys
from importlib.metadata import version
from itertools import pairwise
from typing import Any, NoReturn

from sglang_lilicorr.errors import LiLiCorrError

ALGORITHM = "LILICORR"
SUPPORTED_SGLANG = "0.5.23"


def is_supported() -> bool:
    return version("sglang").partition("+")[0] == SUPPORTED_SGLANG


def refuse_when_selected() -> None:
    """Under another SGLang, make selecting our algorithm fail with the reason."""
    message = (
        f"{ALGORITHM} needs SGLang {SUPPORTED_SGLANG}, but {version('sglang')} is installed. "
        f"Run: pip install sglang=={SUPPORTED_SGLANG}"
    )
    # SGLang swallows a plugin's Exception, and this path needs none of its interfaces.
    words = [word.upper() for argument in sys.argv for word in argument.split("=", 1)]
    if ("--SPECULATIVE-ALGORITHM", ALGORITHM) in pairwise(words):
        raise SystemExit(message)

    def refuse(_server_args: Any) -> NoReturn:
        raise LiLiCorrError(message)

    # For `sglang.Engine` and for configuration files.
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    SpeculativeAlgorithm.register(ALGORITHM, validate_server_args=refuse)(refuse)
