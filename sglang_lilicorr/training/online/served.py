"""The models of a running server, read from its files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from accelerate import PartialState

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.identity import fingerprint
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.shared_weights import SharedWeights, read_shared_weights
from sglang_lilicorr.training.online.client import Served


class Stored(NamedTuple):
    config: DrafterConfig
    tensors: Tensors


@contextmanager
def beside_a_server() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LiLiCorrError(
            "The GPU has no room to train; a server takes nearly all of its own. Name a free one "
            "with CUDA_VISIBLE_DEVICES, or start the server with a lower --mem-fraction-static. "
            "Then run this again."
        ) from None


def drafter_of(served: Served) -> Stored:
    stored = Stored(*load_drafter(served.drafter.path))
    if fingerprint(stored.tensors) != served.drafter.fingerprint:
        raise LiLiCorrError(
            f"{served.drafter.path} has changed since the server loaded it. Start the server "
            "again, or send that folder to /update_weights_from_disk."
        )
    return stored


def files_of(served: Served, model_path: str | None) -> TargetFiles:
    return (
        TargetFiles(model_path) if model_path else TargetFiles(served.model_path, served.revision)
    )


def ends_of(served: Served, files: TargetFiles, config: DrafterConfig) -> SharedWeights:
    group = PartialState(cpu=not torch.cuda.is_available())
    if group.num_processes > 1:
        raise LiLiCorrError("Training on a recording takes one process. Leave out torchrun.")
    return read_shared_weights(files, config, served.drafter.embedding_scale, group.device)
