"""Reads the two weights that a drafter shares with its target: the embedding and the LM head."""

from pathlib import Path

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.gguf_read import dense, is_gguf, open_gguf
from sglang_lilicorr.checkpoint.quantised import dequantize
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError

_EMBEDDING_NAMES = ("embed_tokens", "embeddings", "embed", "wte")
_LM_HEAD_NAMES = ("lm_head", "head", "output", "unembed")
_WEIGHT_SUFFIXES = ("", "_packed", "_scale", "_scale_2", "_scale_inv", "_global_scale")
"""A quantised matrix is stored as several tensors, named `weight` plus one of these."""


class SharedWeights:
    """Holds the target's embedding and LM head, which is all of it that a drafter runs."""

    def __init__(self, embedding: nn.Module, lm_head: Tensor) -> None:
        self.embedding = embedding
        self.lm_head = lm_head
        self.device = lm_head.device


def read_shared_weights(
    files: TargetFiles, config: DrafterConfig, scale: float, device: torch.device
) -> SharedWeights:
    """Read the shared weights from the target's files, without loading its layers.

    `scale` is the factor by which the target multiplies its embeddings.
    """
    shape = (config.vocab_size, config.hidden_size)
    table, lm_head = _read_matrices(files)
    is_tied = lm_head is None
    if lm_head is None:
        lm_head = table
    if table is None or lm_head is None or not _fits(table, shape) or not _fits(lm_head, shape):
        raise LiLiCorrError(
            f"{files.source} has no embedding and LM head of the shape {list(shape)} that are "
            "dense, FP8, NVFP4 or GGUF. Give --model-path a copy of the target that has them."
        )
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    lm_head = lm_head[: config.vocab_size].to(device, dtype)
    table = lm_head if is_tied else table[: config.vocab_size].to(device, dtype)
    embedding = nn.Embedding.from_pretrained(table if scale == 1 else table * scale)
    embedding.embed_scale = scale  # Transformers' scaled embeddings have this attribute too.
    return SharedWeights(embedding, lm_head)


def _fits(matrix: Tensor, shape: tuple[int, int]) -> bool:
    """A matrix may have rows of padding beyond the vocabulary."""
    return matrix.is_floating_point() and matrix[: shape[0]].shape == shape


def _read_matrices(files: TargetFiles) -> tuple[Tensor | None, Tensor | None]:
    """Return the embedding's table and the LM head, with None for one that is not stored."""
    path = Path(files.source).expanduser()
    if not is_gguf(path):
        return _read_matrix(files, _EMBEDDING_NAMES), _read_matrix(files, _LM_HEAD_NAMES)
    stored = {tensor.name: tensor for tensor in open_gguf(path).tensors}

    def read(name: str) -> Tensor | None:
        return dense(stored[name]) if name in stored else None

    return read("token_embd.weight"), read("output.weight")


def _read_matrix(files: TargetFiles, names: tuple[str, ...]) -> Tensor | None:
    """Read and dequantise the matrix that is stored under the first of `names` that exists."""
    for name in names:
        parts = {}
        for suffix in _WEIGHT_SUFFIXES:
            if (tensor := files.tensor(f"{name}.weight{suffix}")) is not None:
                parts[f"weight{suffix}"] = tensor
        if parts:
            # An unknown quantisation yields no `weight`. The caller then refuses the raw tensor.
            raw = next(iter(parts.values()))
            return dequantize(parts, files.source).get("weight", raw)
    return None
