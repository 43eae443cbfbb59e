"""The platform class. It loads in the middle of SGLang's own imports, so ours are lazy."""

from collections.abc import Callable

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.host.compat.versions import PORTABLE_BACKEND


class PortableCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(graph_capture=True)

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"

    def apply_server_args_defaults(self, server_args: object) -> None:
        from sglang_lilicorr.host.cpu_platform import defaults

        if not defaults.is_registered():
            raise LiLiCorrError(
                "The portable CPU platform is active, but its hooks are not installed. Look for "
                "a plugin error above; if SGLANG_PLUGINS is set, add `lilicorr` to it."
            )

    def get_default_attention_backend(self) -> str:
        return PORTABLE_BACKEND

    def get_default_speculative_draft_attention_backend(self, algorithm: str) -> str:
        return PORTABLE_BACKEND

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return backend == PORTABLE_BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == "DFLASH"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_compile_backend(self, mode: str | None = None) -> str:
        """Needs no C++ compiler."""
        return "eager"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from sglang_lilicorr.cpu.slots import read_slots

        return read_slots

    def get_graph_runner_cls(self) -> type:
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_full_graph_backend_cls(self) -> type:
        from sglang_lilicorr.host.cpu_platform.graph_backend import ReplayBackend

        return ReplayBackend

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang_lilicorr.host.cpu_platform import fused_layers, patches
        from sglang_lilicorr.host.cpu_platform.linear import use_cpu_linear

        patches.install_for_target()
        use_cpu_linear(model)
        fused_layers.register(model)
        for module in model.modules():
            if hasattr(module, "use_table_qk_norm_rope"):  # A Triton kernel, used in bfloat16.
                vars(module)["use_table_qk_norm_rope"] = False
            if type(module).__name__ == "Llama4Attention" and module.rotary_emb is not None:
                module.get_submodule("rotary_emb").register_forward_hook(_rotate_in_place)


def _rotate_in_place(
    _rope: torch.nn.Module, inputs: tuple[torch.Tensor, ...], rotated: tuple[torch.Tensor, ...]
) -> None:
    """As a GPU's kernel does. Llama 4 drops the result."""
    for given, result in zip(inputs[1:], rotated, strict=True):
        given.copy_(result)
