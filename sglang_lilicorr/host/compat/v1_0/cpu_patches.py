"""The CPU platform's patches that only this version needs."""

from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_flags

from sglang_lilicorr.host.patching import Original, patch
from sglang_lilicorr.kernels.launch import kernel

_ASKS = "SGLang asks the platform, not the device's name, how to capture."


@patch(
    "model_executor.model_runner.ModelRunner._uses_cpu_graph_attention_backend", remove_when=_ASKS
)
def _capture_any_backend(_original: Original, _runner: object) -> bool:
    """On a CPU, SGLang captures only its own engine's attention. The flag is on as it begins."""
    return bool(get_flags().capture.enable_torch_compile)


@patch("model_executor.model_runner_components.cuda_graph_setup.CPUGraphRunner", remove_when=_ASKS)
def _capture_as_a_gpu_would(_compiling: type) -> type:
    """On a CPU, SGLang would not ask the platform for its graph runner."""
    return DecodeCudaGraphRunner


@patch(
    "kvcache.mla_buffer.set_mla_kv_buffer_naive",
    root="sglang.kernels.ops",
    remove_when="The CPU platform's graphs are no longer recordings of operators.",
)
def _store_as_a_kernel(original: Original, *args: object, **kwargs: object) -> object:
    """It stores a latent drafter's KV. Its version in torch counts rows on the host."""
    return kernel(original)(*args, **kwargs)
