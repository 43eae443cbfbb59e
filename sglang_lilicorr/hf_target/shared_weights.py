"""All that a drafter shares with its target: the embedding and the LM head."""

from pathlib import Path

import torch
from torch import Tensor, nn

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.gguf_read import dense, is_gguf, open_gguf
from sglang_lilicorr.checkpoint.quantised import dequantize
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError

_EMBEDDINGS = ("embed_tokens", "embeddings", "embed", "wte")
_LM_HEADS = ("lm_head", "head", "output", "unembed")
_PARTS = ("", "_packed", "_scale", "_scale_2", "_scale_inv", "_global_scale")


class SharedWeights:
    def __init__(self, embedding: nn.Module, lm_head: Tensor) -> None:
        self.embedding, self.lm_head, self.device = embedding, lm_head, lm_head.device


def read_shared_weights(
    files: TargetFiles, config: DrafterConfig, scale: float, device: torch.device
) -> SharedWeights:
    """From the target's files, without its layers. The target multiplies embeddings by `scale`."""
    shape = (config.vocab_size, config.hidden_size)
    if is_gguf(path := Path(files.source).expanduser()):
        stored = {tensor.name: tensor for tensor in open_gguf(path).tensors}
        found = (stored.get(f"{name}.weight") for name in ("token_embd", "output"))
        table, lm_head = (None if one is None else dense(one) for one in found)
    else:
        table, lm_head = (_matrix(files, names) for names in (_EMBEDDINGS, _LM_HEADS))
    lm_head = table if lm_head is None else lm_head  # They are tied.
    if table is None or lm_head is None or not _fits(table, shape) or not _fits(lm_head, shape):
        raise LiLiCorrError(
            f"{files.source} has no embedding and LM head of the shape {list(shape)} that are "
            "dense, FP8, NVFP4 or GGUF. Give --model-path a copy of the target that has."
        )
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    is_tied, lm_head = lm_head is table, lm_head[: shape[0]].to(device, dtype)
    table = lm_head if is_tied else table[: shape[0]].to(device, dtype)
    embedding = nn.Embedding.from_pretrained(table if scale == 1 else table * scale)
    embedding.embed_scale = scale
    return SharedWeights(embedding, lm_head)


def _fits(matrix: Tensor, shape: tuple[int, int]) -> bool:
    return matrix.is_floating_point() and matrix[: shape[0]].shape == shape


def _matrix(files: TargetFiles, names: tuple[str, ...]) -> Tensor | None:
    for name in names:
        found = {f"weight{part}": files.tensor(f"{name}.weight{part}") for part in _PARTS}
        if parts := {key: tensor for key, tensor in found.items() if tensor is not None}:
            return dequantize(parts, files.source).get("weight", next(iter(parts.values())))
    return None
