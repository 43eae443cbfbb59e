"""Writes a drafter as a GGUF file for llama.cpp."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from sglang_lilicorr.checkpoint import gguf_names as names
from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.export import backbone_only
from sglang_lilicorr.checkpoint.scratch import publish, scratch_for
from sglang_lilicorr.errors import LiLiCorrError

_Type = gguf.GGMLQuantizationType
TYPES = {"float32": _Type.F32, "float16": _Type.F16, "bfloat16": _Type.BF16, "q8_0": _Type.Q8_0}
_INTEGER_ROPE_KEYS = ("rope_dim", "original_max_position_embeddings")


def export_gguf(
    path: Path,
    config: DrafterConfig,
    tensors: Tensors,
    dtype: str,
    add_vocabulary: Callable[[gguf.GGUFWriter, int], None],
) -> None:
    """Write the drafter to `path`, whole or not at all. `dtype` is a key of `TYPES`.

    `add_vocabulary(writer, size)` must give the writer the target's tokens, padded to `size`.
    """
    _check_representable(config, tensors)
    config, tensors = _fold_settings_into_weights(config, tensors)
    metadata = _metadata(config)
    with scratch_for(path) as scratch:
        writer = gguf.GGUFWriter(scratch / path.name, names.ARCHITECTURE)
        add_vocabulary(writer, config.vocab_size)
        for key, value in metadata.items():
            is_count = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{names.ARCHITECTURE}.{key}", value, kind)
        # The target's tokenizer may have brought a mask token, which is not the drafter's.
        writer.kv_data[0].pop(names.MASK_KEY, None)
        writer.add_mask_token_id(config.mask_token_id)
        for name, tensor in tensors.items():
            data, stored_as = _encoded(name, tensor, TYPES[dtype])
            writer.add_tensor(names.gguf_name(name) or name, data, raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        publish(scratch / path.name, path)


def _check_representable(config: DrafterConfig, tensors: Tensors) -> None:
    if unknown := [name for name in tensors if names.gguf_name(name) is None]:
        # If the last such tensor belongs to the head, the backbone alone may still convert.
        fix = (
            "Add --backbone-only."
            if unknown[-1] not in backbone_only(config, tensors)[1]
            else "Keep this drafter in safetensors."
        )
        raise LiLiCorrError(f"llama.cpp's drafters have no place for {unknown[-1]}. {fix}")
    if config.swiglu:
        raise LiLiCorrError("llama.cpp's drafters use SiLU. Keep this drafter in safetensors.")


def _fold_settings_into_weights(
    config: DrafterConfig, tensors: Tensors
) -> tuple[DrafterConfig, Tensors]:
    """Return an equivalent drafter with NeoX-style RoPE and no scale on its attention's values.

    Queries and keys get their channels in the same new order, which leaves their products as they
    were.
    """
    tensors = dict(tensors)
    order = torch.arange(config.head_dim)
    if not config.rope_is_neox_style:
        rotary_dim = config.rotary_dim or config.head_dim
        order = torch.cat([order[:rotary_dim:2], order[1:rotary_dim:2], order[rotary_dim:]])
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
            tensors[name] = tensor.unflatten(0, (-1, config.head_dim))[:, order].flatten(0, 1)
        elif name.endswith("v_proj.weight"):
            tensors[name] = tensor.float() * config.attention_value_scale
    return replace(config, rope_is_neox_style=True, attention_value_scale=1.0), tensors


def _metadata(config: DrafterConfig) -> dict[str, object]:
    """Return the metadata, by its keys without the prefix `dflash.`."""
    meta: dict[str, object] = {}
    for key, field in names.KEYS.items():
        value = getattr(config, field)
        if value and key != "attention.value_scale":  # That scale is folded into the weights.
            meta[key] = value
    sliding = [layer in config.sliding_layers for layer in range(config.num_hidden_layers)]
    if config.is_causal is not None:
        meta["attention.causal"] = config.is_causal
    elif len(set(sliding)) == 1:
        meta["attention.causal"] = sliding[0]  # By default, only sliding layers are causal.
    meta |= _rope_metadata(config)
    return meta | {
        "attention.value_length": config.head_dim,
        "attention.sliding_window": config.sliding_window or 0,
        "attention.sliding_window_pattern": sliding,
        "sample_from_anchor": config.sample_from_anchor,
        "target_layers": [layer + 1 for layer in config.target_layer_ids],
    }


def _rope_metadata(config: DrafterConfig) -> dict[str, object]:
    rope = dict(config.rope_scaling or {}, rope_dim=config.rotary_dim or config.head_dim)
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    has_known_type = rope.get("rope_type", "yarn") in ("yarn", "linear")
    has_known_keys = set(rope) <= set(names.ROPE_KEYS.values())
    if not (has_known_type and has_known_keys):
        raise LiLiCorrError(
            f"GGUF cannot hold the RoPE scaling {rope}. Keep this drafter in safetensors."
        )
    meta: dict[str, object] = {}
    for key, field in names.ROPE_KEYS.items():
        if (value := rope.get(field)) is not None:
            meta[key] = value if field in ("rope_type", *_INTEGER_ROPE_KEYS) else float(value)
    return meta


def _encoded(
    name: str, tensor: Tensor, wanted: gguf.GGMLQuantizationType
) -> tuple[np.ndarray, gguf.GGMLQuantizationType | None]:
    """Return a tensor's data and its GGUF type. A type of None stands for the array's own."""
    if name == "d2t":
        return (tensor + torch.arange(len(tensor))).numpy(), None
    values = tensor.float().contiguous().numpy()
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    # Only a matrix whose rows are whole quantisation blocks is converted. The rest stay float32.
    if tensor.ndim != 2 or tensor.shape[1] % block_size:
        return values, None
    return gguf.quantize(values, wanted), wanted
