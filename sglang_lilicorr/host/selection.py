"""These are the names under which SGLang knows us. This module must import under any SGLang."""

ALGORITHM = "LILICORR"
"""The value of --speculative-algorithm that selects us."""
PORTABLE_BACKEND = "portable"
"""The name of the CPU platform's attention backend."""


def is_ours(speculative_algorithm: str | None, dllm_algorithm: str | None) -> bool:
    """Tell whether the values of the two flags select us.

    Any diffusion algorithm that SGLang does not have counts as ours, so that a misspelt name gets
    our error, which lists every valid one.
    """
    if dllm_algorithm is None:
        return (speculative_algorithm or "").upper() == ALGORITHM
    from sglang.srt.dllm.algorithm import algo_name_to_cls

    return dllm_algorithm not in algo_name_to_cls
