"""This module makes a drafter with random weights, so that a server can record for a first one."""

import hashlib
import json
from pathlib import Path

import torch
from filelock import FileLock
from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.tensors import expected_shapes
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.hf_target.geometry import UNTRAINED, TargetSummary, choose_config
from sglang_lilicorr.host.launch.staging import cache_folder


def untrained_drafter(server_args: ServerArgs) -> Path:
    """Return the folder of such a drafter for this target. It is written on first use."""
    args = resolving_view(server_args)
    target = model_config_of(server_args)
    tokenizer = load_tokenizer(args.tokenizer_path or args.model_path, args.trust_remote_code)
    summary = TargetSummary.estimated(target.hf_text_config, tokenizer)
    config = choose_config(summary, init=None, block_size=None, convolutions=False)
    digest = hashlib.sha256(json.dumps(public_config(config)).encode()).hexdigest()[:16]
    folder = cache_folder() / digest / UNTRAINED
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name("lock")):
        if not (folder / "config.json").exists():
            noise = torch.Generator().manual_seed(0)
            # A norm's weights lie around 1, and all others around 0.
            tensors = {
                name: torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.02, generator=noise)
                + name.endswith("norm.weight")
                for name, shape in expected_shapes(config).items()
            }
            export_drafter(folder, config, tensors)
    return folder
