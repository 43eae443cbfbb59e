"""This module tells whether a quantised drafter can stay packed, or must be expanded."""

from pathlib import Path

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.runtime_context import get_platform
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.packed import packing_of


def has_kernels(device: str) -> bool:
    """Tell whether SGLang has kernels for quantised weights on this kind of device."""
    return device == "cuda"


def why_not(server_args: ServerArgs) -> str | None:
    """Say why SGLang cannot run the staged drafter's packed weights, if it cannot."""
    args = resolving_view(server_args)
    staged = args.speculative_draft_model_path
    if not packing_of(Path(staged)):
        return None
    from sglang.srt.model_loader.weight_utils import get_quant_config

    try:
        model = ModelConfig.from_server_args(server_args, model_path=staged, is_draft_model=True)
        scheme = get_quant_config(model, LoadConfig(), {})
    except (ValueError, KeyError, AssertionError, NotImplementedError) as error:
        return f"SGLang does not take their scheme ({error})."
    if model.dtype not in scheme.get_supported_act_dtypes():
        return f"SGLang's {model.quantization} kernels do not take {model.dtype}."
    if args.device == "cuda" and get_platform().device_sm < scheme.get_min_capability():
        return f"this GPU is too old for SGLang's {model.quantization} kernels."
    return None
