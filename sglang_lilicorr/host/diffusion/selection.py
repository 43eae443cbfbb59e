"""Notices that `--dllm-algorithm` names one of our rules. Until then, nothing is patched."""

from collections.abc import Callable

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.envs import INTERNAL_DLLM
from sglang_lilicorr.host.compat.versions import is_ours


def register() -> None:
    register_resolution_hook("handle_cuda_graph_config")(_resolve)
    if INTERNAL_DLLM.get():
        from sglang_lilicorr.host.diffusion import algorithm

        algorithm.register()


def _resolve(server_args: ServerArgs, previous: Callable[[ServerArgs], None]) -> None:
    if is_ours(None, resolving_view(server_args).dllm_algorithm):
        from sglang_lilicorr.host.diffusion import algorithm
        from sglang_lilicorr.host.launch import diffusion

        diffusion.plan(server_args)
        algorithm.register()
        INTERNAL_DLLM.set("1")
    previous(server_args)
