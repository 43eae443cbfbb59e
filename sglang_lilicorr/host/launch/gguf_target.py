"""A GGUF target's RoPE. llama.cpp reorders Llama's heads, and SGLang does not notice."""

import json
from pathlib import Path

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.gguf_read import is_gguf, open_gguf

_KEY = "rope_is_neox_style"


def declare_rope(server_args: ServerArgs) -> None:
    args = resolving_view(server_args)
    overrides, path = json.loads(args.json_model_override_args), Path(args.model_path)
    if _KEY not in overrides and is_gguf(path):
        architecture = open_gguf(path).get_field("general.architecture")
        if architecture and architecture.contents() == "llama":
            changed = json.dumps(overrides | {_KEY: False})
            declare_resolution(server_args, "sglang-lilicorr", json_model_override_args=changed)
