"""SmolLM2 and its drafter with extra attention heads of zeros, so that two ranks can share them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from harness.models import tiny
from sglang_lilicorr.checkpoint.load import load_drafter


def _pad(tensors, heads, kv_heads, head_dim):
    def pad(name, tensor):
        kind = name.removesuffix(".weight").rpartition("self_attn.")[2]
        if kind == "o_proj":
            return F.pad(tensor, (0, heads * head_dim - tensor.shape[1]))
        rows = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}.get(kind)
        return F.pad(tensor, (0, 0, 0, rows * head_dim - len(tensor))) if rows else tensor

    return {name: pad(name, tensor) for name, tensor in tensors.items()}


def target(smollm, folder):
    shutil.copytree(smollm, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = _pad(load_file(Path(smollm, "model.safetensors")), 12, 4, 64)
    save_file(tensors, folder / "model.safetensors")
    return folder


def drafter(source, folder):
    config, tensors = load_drafter(source)
    kv_heads = config.num_key_value_heads + config.num_key_value_heads % 2
    heads = kv_heads * config.num_attention_heads // config.num_key_value_heads
    config = replace(config, num_attention_heads=heads, num_key_value_heads=kv_heads)
    return tiny.save_drafter(folder, config, _pad(tensors, heads, kv_heads, config.head_dim))
