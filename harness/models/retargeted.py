"""SmolLM2 as quantisation tools would have saved it."""

import json
import shutil
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file

from harness.models import layouts


def rotated(smollm, folder):
    """QuaRot: each norm's gains go into the linears after it, and the stream is turned by Q."""
    shutil.copytree(smollm, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    raw, stored = layouts.read(Path(smollm))
    tensors = {name: tensor.float() for name, tensor in stored.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    noise = torch.randn(2 * (raw["hidden_size"],), generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(noise).Q.contiguous()

    def turn(name, weight):
        if "norm" in name:
            return torch.ones_like(weight)
        if "o_proj" in name or "down_proj" in name:
            return rotation.T @ weight
        layer, _, _ = name.partition(".self_attn" if "self_attn" in name else ".mlp")
        norm = "input_layernorm" if "self_attn" in name else "post_attention_layernorm"
        gains = "model.norm.weight" if name == "lm_head.weight" else f"{layer}.{norm}.weight"
        return (weight if "embed_tokens" in name else weight * tensors[gains]) @ rotation

    raw |= {"tie_word_embeddings": False, "torch_dtype": "float32"}
    layouts.write(folder, raw, {name: turn(name, weight) for name, weight in tensors.items()})
    (folder / "optional").mkdir()
    save_file({"global_rotation": rotation}, folder / "optional/quarot.safetensors")
    where = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    description = dict.fromkeys(tensors, "FLOAT") | {"optional": where}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder


def as_gguf(smollm, file, kind=gguf.GGMLQuantizationType.Q8_0):
    """With interleaved RoPE and without `output.weight`."""
    raw, tensors = layouts.read(Path(smollm))
    writer = gguf.GGUFWriter(file, "llama")
    layouts.add_geometry(writer, raw | {"head_dim": 64})
    vocabulary = json.loads(Path(smollm, "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3] * 17 + [1] * (len(vocabulary) - 17))
    gguf.SpecialVocab(smollm, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, raw["num_hidden_layers"])
    _, tensors = layouts.interleaved({"head_dim": 64}, tensors)
    named = {names.get_name(name, [".weight"]): tensor for name, tensor in tensors.items()}
    layouts.finish(writer, named, kind)
    return file
