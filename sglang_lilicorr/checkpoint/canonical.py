"""Any tool's tensors to dense ones under their public names, checked against the configuration."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.fields import Fields
from sglang_lilicorr.checkpoint.quantised import dequantize
from sglang_lilicorr.checkpoint.tensors import MASK_VECTOR, check_shapes
from sglang_lilicorr.errors import LiLiCorrError

Tensors = dict[str, Tensor]

_DENSE = (torch.float32, torch.bfloat16, torch.float16)
_RENAMED = {
    r"^model\.": "",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"(_codebook)\.weight$": r"\1",
    # Model-Optimizer numbers the parts of a Sequential.
    r"^(lilicorr)\.feature_mlp\.0\.": r"\1.feature_norm.",
    r"^(lilicorr\.feature_mlp)\.1\.": r"\1.up_proj.",
    r"^(lilicorr\.feature_mlp)\.3\.": r"\1.down_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.0\.": r"\1.up_proj.",
    r"^(lilicorr\.layers\.\d+\.mlp)\.2\.": r"\1.down_proj.",
}
# Only training reads these, or they follow from the configuration.
_UNUSED = re.compile(r"t2d|verifier_(norm|lm_head)\.weight|.*rotary_emb\.inv_freq")
_BACKBONE_NORM = re.compile(r"(layers\..*|hidden_)?norm\.weight")


def canonical(
    config: DrafterConfig, raw: Mapping[str, Any], stored: Iterable[tuple[str, Tensor]], source: str
) -> tuple[DrafterConfig, Tensors]:
    """`raw` is what `config` was parsed from. The optional parts are those that are stored."""
    fields = Fields(raw, source)
    scheme = fields.get("quantization_config")
    block = scheme.get("weight_block_size") if isinstance(scheme, Mapping) else None
    tensors = _unfused(dequantize(renamed(stored, source), source, block), config)
    if not config.draft_vocab_size and "d2t" in tensors and not tensors["d2t"].any():
        del tensors["d2t"]
    if fields.get("markov_rank") == 0:  # A DSpark without a head is DFlash, which has no such part.
        tensors = {
            name: t for name, t in tensors.items() if not name.startswith("confidence_head.")
        }
    has_lm_head = fields.flag("has_own_lm_head", "lm_head.weight" in tensors)
    config = replace(
        config,
        has_embed_tokens=fields.flag("has_embed_tokens", "embed_tokens.weight" in tensors),
        has_own_lm_head=has_lm_head or bool(config.draft_vocab_size),
        has_mask_embedding=MASK_VECTOR in tensors,
        confidence_inputs=_confidence_inputs(config, tensors),
    )
    check_shapes(config, {name: tuple(t.shape) for name, t in tensors.items()}, source)
    for name, tensor in tensors.items():
        if name == "d2t":
            tensors[name] = _checked_map(tensor, config.vocab_size, source)
        elif tensor.dtype not in _DENSE:
            raise LiLiCorrError(
                f"{source}: the tensor {name} is {tensor.dtype}. "
                "Export the drafter in bfloat16, float16, float32, FP8 or NVFP4."
            )
        elif _BACKBONE_NORM.fullmatch(name) and fields.flag("use_gemma_norm"):
            tensors[name] = tensor.float() + 1  # Gemma stores each gain less one.
    return config, tensors


def renamed(stored: Iterable[tuple[str, Tensor]], source: str) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in stored:
        name = _public_name(name)
        if name in tensors:
            raise LiLiCorrError(
                f"{source}: the tensor {name} is stored twice. "
                "Keep only one export's files in the folder."
            )
        if not _UNUSED.fullmatch(name):
            tensors[name] = tensor
    return tensors


def marks_a_drafter(name: str) -> bool:
    """True for the tensors that project the aux hidden states, which only a drafter has."""
    return _public_name(name).startswith(("fc.", "hidden_norm."))


def _public_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _unfused(tensors: Tensors, config: DrafterConfig) -> Tensors:
    """Laguna stores queries, keys and values as one matrix."""
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    sizes = [count * config.head_dim for count in heads]
    for name in [name for name in tensors if ".qkv_proj." in name]:
        names = [name.replace("qkv", part) for part in "qkv"]
        if tensors[name].shape[:1] == (sum(sizes),) and not any(one in tensors for one in names):
            tensors |= zip(names, map(torch.clone, tensors.pop(name).split(sizes)), strict=True)
    return tensors


def _confidence_inputs(config: DrafterConfig, tensors: Tensors) -> int:
    weight = tensors.get("confidence_head.proj.weight")
    if weight is None or not config.markov_rank:
        return 0
    return config.hidden_size + config.markov_rank * (weight.numel() > config.hidden_size)


def _checked_map(offsets: Tensor, vocab_size: int, source: str) -> Tensor:
    if offsets.dtype in (torch.int32, torch.int64):
        ids = offsets.long() + torch.arange(len(offsets), device="cpu")
        if ids.min() >= 0 and ids.max() < vocab_size and len(ids.unique()) == len(ids):
            return offsets.long()
    raise LiLiCorrError(
        f"{source}: the tensor d2t must give each draft token its own target token below "
        f"{vocab_size}. In safetensors, draft token i is i + d2t[i]; in GGUF it is d2t[i]. "
        "Export the drafter again."
    )
