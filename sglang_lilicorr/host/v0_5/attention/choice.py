"""Which backend verifies and which decodes. Prefill always stays on the one that stock gets."""

from typing import NamedTuple

from sglang.srt.arg_groups.overrides import attention_backends_of, model_config_of, resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.host.compat import PORTABLE_BACKEND

TREE_BACKENDS = ("fa3", "fa4", "flashinfer", "triton", PORTABLE_BACKEND)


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


def redirect_verify(server_args: ServerArgs) -> dict[str, str]:
    """The arguments that move the verify off trtllm_mha, unless the flags put decoding there."""
    args = resolving_view(server_args)
    if (args.speculative_attention_mode, step_backends(server_args).verify) != (
        "prefill",
        "trtllm_mha",
    ):
        return {}
    _, decode = attention_backends_of(args)
    if decode not in TREE_BACKENDS:
        if args.decode_attention_backend is not None:
            return {}
        # FlashInfer's plans take one head size.
        decode = "triton" if model_config_of(server_args).has_asymmetric_kv else "flashinfer"
    return {"speculative_attention_mode": "decode", "decode_attention_backend": decode}
