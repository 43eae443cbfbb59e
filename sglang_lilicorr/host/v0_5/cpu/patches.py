"""All that SGLang needs to run on a plain CPU. None of it is installed on any other platform."""

from sglang.srt.arg_groups import choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from sglang_lilicorr.host import patching
from sglang_lilicorr.host.compat import PORTABLE_BACKEND
from sglang_lilicorr.host.v0_5.cpu import dense_gguf, graph_patches, kernel_patches
from sglang_lilicorr.host.v0_5.cpu.attention_backend import PortableAttnBackend


def install() -> None:
    patching.install(patching.patches_in(kernel_patches, dense_gguf, graph_patches))
    register_attention_backend(PORTABLE_BACKEND)(PortableAttnBackend)
    choices.add_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_draft_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_deterministic_attention_backend_choices([PORTABLE_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([PORTABLE_BACKEND])
