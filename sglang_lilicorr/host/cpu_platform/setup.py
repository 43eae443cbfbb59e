"""This module installs what SGLang needs to run on a plain CPU. No other platform calls it."""

from functools import cache

from sglang.srt.arg_groups import choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from sglang_lilicorr.host import patches
from sglang_lilicorr.host.cpu_platform.attention_backend import PortableAttnBackend
from sglang_lilicorr.host.selection import PORTABLE_BACKEND


@cache
def install_for_target() -> None:
    """Install what only a process with a model needs, since it is slow to import."""
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )
    from sglang.srt.runtime_context import get_server_args, get_spec

    patches.install(patches.CPU_SCHEDULER)
    if get_spec().speculative_algorithm == "DFLASH":
        patches.install(patches.CPU_DFLASH_SCHEDULER)
    # Latent attention then reads all keys from the pool, in a prefill too.
    AttentionBackendRegistry.register(PORTABLE_BACKEND, lambda *_: AttnForwardMethod.MLA)
    if mambaish_config(model_config_of(get_server_args())) is not None:
        patches.install(patches.CPU_RECURRENT_SCHEDULER)


def install() -> None:
    """Install what every process needs: the basic patches, and our attention backend."""
    patches.install(patches.CPU_EVERY_PROCESS)
    register_attention_backend(PORTABLE_BACKEND)(PortableAttnBackend)
    choices.add_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_draft_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_deterministic_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([PORTABLE_BACKEND])
