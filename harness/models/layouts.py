"""A public LiLiCorr drafter as other tools would have saved it. None of our writers is used."""

import json
import re
from itertools import product

import gguf
import torch
from safetensors.torch import load_file, save_file

from harness.models import tiny

_SUBLAYERS = (("attn", "attention"), ("ffn", "mlp"))


def read(folder):
    tensors = load_file(folder / "model.safetensors")
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, raw, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def vllm(raw, tensors):
    section = raw["dflash_config"] | {"block_size": raw["block_size"]}
    rope = {"rope_type": "default", "rope_theta": raw["rope_theta"]}
    raw = _without(raw, "block_size", "rope_theta") | {"rope_parameters": rope}
    return raw | {"dflash_config": section}, {f"model.{k}": v for k, v in tensors.items()}


def model_optimizer(raw, tensors):
    def numbered(name):
        name = name.replace("feature_norm", "feature_mlp.0")
        name = name.replace("feature_mlp.up_proj", "feature_mlp.1")
        name = name.replace("feature_mlp.down_proj", "feature_mlp.3")
        if name.startswith("lilicorr.layers"):
            return name.replace("up_proj", "0").replace("down_proj", "2")
        return name

    return raw, {numbered(name): tensor for name, tensor in tensors.items()}


def speculators(raw, tensors, kind="lilicorr"):
    section = _without(raw["dflash_config"], "projector_type", "causal")
    top = {key: raw[key] for key in ("block_size", "markov_rank", "draft_vocab_size") if key in raw}
    return {
        "architectures": ["LiLiCorrSpeculator"] if kind == "lilicorr" else raw["architectures"],
        "speculators_model_type": kind,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in section.pop("target_layer_ids")],
        "transformer_layer_config": _without(
            raw, "dflash_config", "architectures", "sample_from_anchor", *top
        ),
        **section,
        **top,
    }, tensors


def interleaved(raw, tensors):
    order = torch.arange(raw["head_dim"]).view(2, -1).T.flatten()
    turned = {
        name: tensor.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
        for name, tensor in tensors.items()
        if re.search(r"self_attn\.[qk]_", name)
    }
    return raw | {"rope_is_neox_style": False}, tensors | turned


def scaled_values(raw, tensors):
    halved = {name: tensor / 2 for name, tensor in tensors.items() if "v_proj" in name}
    return raw | {"attention_value_scale": 2}, tensors | halved


def nvfp4(raw, tensors):
    scheme = {"quant_algo": "W4A16_NVFP4", "group_size": 16, "quant_method": "modelopt_fp4"}
    stored, _ = tiny.quantized({name: tensor.float() for name, tensor in tensors.items()})
    return raw | {"quantization_config": scheme}, stored


def fp8(raw, tensors):
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if name.startswith(("layers", "fc")) and tensor.ndim == 2:
            scale = stored[f"{name}_scale"] = tensor.float().abs().amax(1, keepdim=True) / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
    return raw | {"quantization_config": {"quant_method": "fp8"}}, stored


def dflash(raw, tensors):
    section = {key: raw["dflash_config"][key] for key in ("mask_token_id", "target_layer_ids")}
    backbone = {k: v for k, v in tensors.items() if not k.startswith("lilicorr.")}
    convolutions = {k: v for k, v in raw["dflash_config"].items() if k.startswith("conv_")}
    changes = {"architectures": ["DFlashDraftModel"], "dflash_config": section | convolutions}
    return raw | changes, backbone


def dflash2(raw, tensors):
    """With a selector that adds nothing."""
    raw, tensors = dflash(raw, tensors)
    raw["dflash_config"] |= {"selector_rank": 4, "selector_top_k": 8}
    codebook = torch.ones(raw["vocab_size"], 4)
    return raw | {"architectures": ["DFlash2DraftModel"]}, tensors | {
        "candidate_selector.predecessor_codebook": codebook,
        "candidate_selector.successor_codebook": codebook,
        "candidate_selector.hidden_projection.weight": torch.zeros(4, raw["hidden_size"]),
    }


def dspark(raw, tensors):
    """With a Markov head that adds nothing."""
    raw, tensors = dflash(raw, tensors)
    own = {"architectures": ["DSparkDraftModel"], "markov_rank": 4, "sample_from_anchor": False}
    return raw | own, tensors | {
        "markov_head.markov_w1.weight": torch.ones(raw["vocab_size"], 4),
        "markov_head.markov_w2.weight": torch.zeros(raw["vocab_size"], 4),
        "confidence_head.proj.weight": torch.ones(1, raw["hidden_size"] + 4),
        "confidence_head.proj.bias": torch.ones(1),
    }


def reduced(raw, tensors, lm_head, kept):
    """Drafts only the tokens `kept`."""
    own = {"lm_head.weight": lm_head[kept], "d2t": kept - torch.arange(len(kept))}
    if (markov := tensors.get("markov_head.markov_w2.weight")) is not None:
        own["markov_head.markov_w2.weight"] = markov[kept]
    own["t2d"] = torch.isin(torch.arange(len(lm_head)), kept)
    return raw | {"draft_vocab_size": len(kept)}, tensors | own


def write_gguf(file, raw, tensors, kind=gguf.GGMLQuantizationType.F32):
    """Plain DFlash. The layers' names come from the gguf package."""
    writer = gguf.GGUFWriter(file, "dflash")
    add_geometry(writer, raw)
    writer.add_uint32("dflash.block_size", raw["block_size"])
    aux_layers = raw["dflash_config"]["target_layer_ids"]
    writer.add_array("dflash.target_layers", [layer + 1 for layer in aux_layers])
    writer.add_mask_token_id(raw["dflash_config"]["mask_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, raw["num_hidden_layers"])
    own = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    for layer, (short, long) in product(range(raw["num_hidden_layers"]), _SUBLAYERS):
        ours, theirs = f"layers.{layer}.{long}_conv", f"blk.{layer}.{short}_conv"
        own[f"{ours}.base_kernel"] = f"{theirs}_base"
        own[f"{ours}.kernel_projection.weight"] = f"{theirs}_proj.weight"
    for key in (key for key in raw["dflash_config"] if key.startswith("conv_")):
        writer.add_uint32(f"dflash.{key}", raw["dflash_config"][key])
    named = {
        own.get(name) or names.get_name(f"model.{name}", [".weight"]): tensor
        for name, tensor in tensors.items()
    }
    finish(writer, named, kind)
    return file


def add_geometry(writer, raw):
    writer.add_vocab_size(raw["vocab_size"])
    writer.add_context_length(raw["max_position_embeddings"])
    writer.add_embedding_length(raw["hidden_size"])
    writer.add_feed_forward_length(raw["intermediate_size"])
    writer.add_block_count(raw["num_hidden_layers"])
    writer.add_head_count(raw["num_attention_heads"])
    writer.add_head_count_kv(raw["num_key_value_heads"])
    writer.add_key_length(raw["head_dim"])
    writer.add_rope_dimension_count(raw["head_dim"])
    writer.add_layer_norm_rms_eps(raw["rms_norm_eps"])
    writer.add_rope_freq_base(raw["rope_theta"])


def finish(writer, tensors, kind):
    for name, tensor in tensors.items():
        values = tensor.float().contiguous().numpy()
        if tensor.ndim == 2:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}
