"""All that SGLang needs to run on a plain CPU. None of it is installed on any other platform."""

from functools import cache

from sglang.srt.arg_groups import choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from sglang_lilicorr.host import patching
from sglang_lilicorr.host.compat.installed import cpu_patches
from sglang_lilicorr.host.compat.versions import PORTABLE_BACKEND
from sglang_lilicorr.host.cpu_platform import dense_gguf, graph_patches, kernel_patches
from sglang_lilicorr.host.cpu_platform.attention_backend import PortableAttnBackend


@cache
def install_for_target() -> None:
    """What only a process with a model needs, and is slow to import."""
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )
    from sglang.srt.runtime_context import get_server_args, get_spec

    from sglang_lilicorr.host.cpu_platform import fused_layers

    patching.install(patching.patches_in(fused_layers))
    if get_spec().speculative_algorithm == "DFLASH":
        from sglang_lilicorr.host.compat.installed import cpu_dflash_patches
        from sglang_lilicorr.host.cpu_platform import stock_dflash

        patching.install(patching.patches_in(stock_dflash, cpu_dflash_patches))
    # Latent attention then reads all keys from the pool, in a prefill too.
    AttentionBackendRegistry.register(PORTABLE_BACKEND, lambda *_: AttnForwardMethod.MLA)
    if mambaish_config(model_config_of(get_server_args())) is not None:
        from sglang_lilicorr.host.cpu_platform import recurrent_patches

        patching.install(patching.patches_in(recurrent_patches))


def install() -> None:
    patching.install(patching.patches_in(kernel_patches, dense_gguf, graph_patches, cpu_patches))
    register_attention_backend(PORTABLE_BACKEND)(PortableAttnBackend)
    choices.add_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_draft_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_deterministic_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([PORTABLE_BACKEND])
