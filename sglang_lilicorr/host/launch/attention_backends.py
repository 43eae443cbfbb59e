"""Which backend verifies and which decodes. Prefill always stays on the one that stock gets."""

from typing import NamedTuple

from sglang.srt.arg_groups.overrides import attention_backends_of, model_config_of, resolving_view
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.host.compat.installed import names
from sglang_lilicorr.host.compat.versions import PORTABLE_BACKEND


class StepBackends(NamedTuple):
    verify: str
    paused: str


def step_backends(server_args: ServerArgs) -> StepBackends:
    """`server_args` itself keeps the flags as they were given."""
    args = resolving_view(server_args)
    prefill, decode = attention_backends_of(args)
    if args.speculative_attention_mode == "prefill":
        return StepBackends(prefill, decode)
    if server_args.speculative_attention_mode == "prefill":  # `redirect_verify` has changed it.
        return StepBackends(decode, server_args.decode_attention_backend or args.attention_backend)
    return StepBackends(decode, decode)


def why_no_mask(server_args: ServerArgs) -> str | None:
    """At launch, by name. `mask.spans_prefix` checks the class once it is built."""
    backend, target = step_backends(server_args).verify, model_config_of(server_args)
    if backend in (able := _tree_backends(target)):
        return None
    advised = "triton" if target.has_attention_sinks else able[0]
    return (
        f"the {backend} attention backend takes no tree mask for this target. For a tree, add "
        f"--decode-attention-backend {advised} --speculative-attention-mode decode"
    )


def _tree_backends(target: ModelConfig) -> tuple[str, ...]:
    """The first is the fastest of those that run on most GPUs."""
    if target.is_local_attention_model:
        return "fa3", "fa4", PORTABLE_BACKEND
    if target.attention_arch == AttentionArch.MLA:  # "flashinfer" is then another class.
        return "triton", "fa3", PORTABLE_BACKEND
    if target.has_asymmetric_kv or target.swa_head_dim != target.head_dim:
        return "triton", "fa3", "fa4", PORTABLE_BACKEND  # FlashInfer's plans take one head size.
    if not names.flashinfer_serves(target):
        return "triton", "fa3", "fa4", "flashinfer", PORTABLE_BACKEND
    return "flashinfer", "triton", "fa3", "fa4", PORTABLE_BACKEND


def redirect_verify(server_args: ServerArgs) -> dict[str, str]:
    """The arguments that move the verify off trtllm_mha, unless the flags put decoding there."""
    args = resolving_view(server_args)
    if (args.speculative_attention_mode, step_backends(server_args).verify) != (
        "prefill",
        "trtllm_mha",
    ):
        return {}
    _, decode = attention_backends_of(args)
    able = _tree_backends(model_config_of(server_args))
    if decode not in able:
        if args.decode_attention_backend is not None or able[0] == "fa3":  # Not on Blackwell.
            return {}
        decode = able[0]
    return {"speculative_attention_mode": "decode", "decode_attention_backend": decode}
