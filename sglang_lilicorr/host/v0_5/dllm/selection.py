"""Notices that `--dllm-algorithm` names one of our rules. Until then, nothing is patched."""

import os
from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

_SELECTED = "SGLANG_LILICORR_INTERNAL_DLLM"
"""Tells the launcher's child processes, which load plugins before they see any argument."""


def register() -> None:
    register_resolution_hook("handle_cuda_graph_config")(_resolve)
    if os.getenv(_SELECTED):
        from sglang_lilicorr.host.v0_5.dllm import rounds

        rounds.install_bridge()


def _resolve(server_args: Any, previous: Any) -> None:
    if (name := resolving_view(server_args).dllm_algorithm) is not None:
        from sglang.srt.dllm.algorithm import algo_name_to_cls

        if name not in algo_name_to_cls:
            from sglang_lilicorr.host.v0_5.dllm import launch, rounds

            launch.plan(server_args)
            rounds.install_bridge()
            os.environ[_SELECTED] = "1"
    previous(server_args)
