"""Registers GPU attention backends that store a forward's KV before they read any.

A row can then attend to another row of the same forward. Each backend's module needs its own GPU
library, so it is imported only when it is chosen.
"""

from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.model_runner import ModelRunner


def register(block_size: int) -> None:
    @register_attention_backend("fa3")
    def flash_attention(runner: ModelRunner) -> AttentionBackend:
        from sglang_lilicorr.host.diffusion.flash_attention import BlockFlashAttention

        return BlockFlashAttention(runner, block_size)

    @register_attention_backend("flashinfer")
    def flashinfer(runner: ModelRunner) -> AttentionBackend:
        from sglang_lilicorr.host.attention.flashinfer import SplitFlashInfer

        return SplitFlashInfer(runner, lag=0, block_size=block_size)
