"""An unchanged drafter under a QuaRot target, whose residual stream is the original's times Q."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.load import read_json, read_safetensors
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.envs import UNROTATED_MODEL
from sglang_lilicorr.errors import LiLiCorrError

_DESCRIPTION = "quant_model_description.json"
_EMBEDDING, _LM_HEAD = "embed_tokens.weight", "lm_head.weight"
_TOLERANCE = 0.05


class Fitted(NamedTuple):
    """A drafter as it runs under one target."""

    config: DrafterConfig
    tensors: Tensors
    rotation: Tensor | None
    """Q. The target's embeddings times its transpose are those that the drafter knows."""


def fit_to(target: TargetFiles, config: DrafterConfig, tensors: Tensors) -> Fitted:
    if (rotation := _read_rotation(target, config.hidden_size)) is None:
        return Fitted(config, tensors, None)
    by_layer = tensors["fc.weight"].float().unflatten(1, (-1, config.hidden_size))
    if names := sorted((n for n in tensors if n.startswith("aux_hidden_norms.")), key=_place):
        gains = torch.stack([tensors[name].float() for name in names])  # They do not rotate.
        by_layer = by_layer * gains
        tensors = tensors | dict(zip(names, torch.ones_like(gains), strict=True))
    tensors = tensors | {"fc.weight": (by_layer @ rotation).flatten(1)}
    if not config.has_own_lm_head:
        tensors[_LM_HEAD] = _known_lm_head(target, rotation, config)
    return Fitted(replace(config, has_own_lm_head=True), tensors, rotation)


def _place(name: str) -> int:
    return int(name.split(".")[1])


def _read_rotation(target: TargetFiles, width: int) -> Tensor | None:
    description = target.find(_DESCRIPTION)
    match read_json(description) if description else None:
        case {"optional": {"quarot": {"rotation_map": {"global_rotation": str(name)}}}}:
            is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            file = target.find(name) if is_inside else None
        case _:
            return None
    stored = read_safetensors(file).get("global_rotation") if file else None
    if stored is not None and stored.shape == (width, width):
        rotation = stored.float()
        some = rotation[:: width // 64 + 1]
        if torch.allclose(some @ some.T, torch.eye(len(some), device="cpu"), atol=_TOLERANCE):
            return rotation
    raise LiLiCorrError(
        f"{description} says that the target is rotated, but {name} in that folder does not hold "
        f"`global_rotation`, an orthogonal {width} x {width} matrix. Download the target again."
    )


def _known_lm_head(target: TargetFiles, rotation: Tensor, config: DrafterConfig) -> Tensor:
    """Rotation folds the final norm's gains into the LM head, and the drafter knows it without."""
    shape = (config.vocab_size, config.hidden_size)
    if source := UNROTATED_MODEL.get():
        original = TargetFiles(source)
        head = original.tensor(_LM_HEAD)
        head = original.tensor(_EMBEDDING) if head is None else head
        if head is None or head.shape != shape or not head.is_floating_point():
            raise LiLiCorrError(
                f"{UNROTATED_MODEL.name} is {source}, which has no dense LM head of the shape "
                f"{list(shape)} in safetensors. Name the model that the target was rotated from."
            )
        return head
    embedding, head = target.tensor(_EMBEDDING), target.tensor(_LM_HEAD)
    if embedding is not None and embedding.shape == shape and embedding.is_floating_point():
        embedding = embedding.float() @ rotation.T
        if head is None or (head.shape == shape and _was_tied(embedding, head, rotation)):
            return embedding
    raise LiLiCorrError(
        f"{target.source} is rotated, and its files no longer hold the LM head that the drafter "
        f"knows. Set {UNROTATED_MODEL.name} to the folder or Hub id of the model before rotation."
    )


def _was_tied(embedding: Tensor, head: Tensor, rotation: Tensor) -> bool:
    """Then each channel of the head is the embedding's times a gain."""
    rows = slice(None, None, len(head) // 1024 + 1)
    cosines = torch.cosine_similarity(embedding[rows], head[rows].float() @ rotation.T, dim=0)
    return bool(cosines.abs().median() > 1 - _TOLERANCE)
