"""This module corrects the RoPE of a Llama target that is loaded from a GGUF file.

llama.cpp reorders the dimensions of Llama's heads when it converts a model. SGLang does not notice,
and would rotate the wrong pairs.
"""

import json
from pathlib import Path

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.gguf_read import is_gguf, open_gguf

_KEY = "rope_is_neox_style"


def declare_rope(server_args: ServerArgs) -> None:
    """Turn off NeoX-style RoPE for such a target, unless the user has set the style."""
    args = resolving_view(server_args)
    overrides = json.loads(args.json_model_override_args)
    path = Path(args.model_path)
    if _KEY not in overrides and is_gguf(path):
        architecture = open_gguf(path).get_field("general.architecture")
        if architecture and architecture.contents() == "llama":
            changed = json.dumps(overrides | {_KEY: False})
            declare_resolution(server_args, "sglang-lilicorr", json_model_override_args=changed)
