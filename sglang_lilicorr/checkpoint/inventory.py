"""Reads the names and shapes of a checkpoint's tensors, without their values."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from sglang_lilicorr.checkpoint.canonical import marks_a_drafter
from sglang_lilicorr.checkpoint.gguf_read import holds_a_drafter, is_gguf
from sglang_lilicorr.checkpoint.lfs import refuse_pointer
from sglang_lilicorr.checkpoint.load import explaining_damage, read_json
from sglang_lilicorr.checkpoint.locate import locate
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.checkpoint.tensors import Shapes
from sglang_lilicorr.errors import LiLiCorrError

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"-\d+-of-(\d+)\.")


def is_drafter(source: str) -> bool:
    """True if a path or Hub id has a drafter's tensors, whatever its config.json says.

    Raises LiLiCorrError for a file that is too damaged to tell.
    """
    # A sharded model's index lists its tensors, which spares us the download of a large target.
    if index := TargetFiles(source).find(_INDEX):
        return any(map(marks_a_drafter, _weight_map(index)))
    try:
        path = locate(source)
    except LiLiCorrError:
        if Path(source).expanduser().exists():
            raise
        return False  # SGLang has other sources for a target, such as ModelScope.
    if is_gguf(path):
        return holds_a_drafter(path)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return any(map(marks_a_drafter, read_shapes(files)))


def weight_files(folder: Path) -> list[Path]:
    """List the weight files of the model in `folder`, in Hugging Face's layout or Mistral's."""
    if (folder / _INDEX).exists():
        shards = {folder / name for name in _weight_map(folder / _INDEX).values()}
        return sorted({*shards, *folder.glob("consolidated*.safetensors")})
    # A file with a rank in its name holds SGLang's slices of the tensors, not whole ones.
    files = [file for file in folder.glob("*.safetensors") if "-rank-" not in file.name]
    return sorted(files or folder.glob("pytorch_model*.bin"))


def read_shapes(files: Iterable[Path]) -> Shapes:
    """Return the shape of each tensor in safetensors or torch files. No file can run code."""
    shapes: Shapes = {}
    for file in files:
        shapes |= _from_safetensors(file) if file.suffix == ".safetensors" else _from_torch(file)
    return shapes


def check_shards(files: Sequence[Path]) -> None:
    """Raise if shards are missing, as after a save that was cut short before it wrote its index."""
    totals = [int(match[1]) for file in files if (match := _SHARD.search(file.name))]
    if totals and len(totals) < max(totals):
        raise LiLiCorrError(
            f"{files[0].parent} has {len(totals)} of its {max(totals)} shards. Save it again."
        )


def _weight_map(index: Path) -> dict[str, str]:
    match read_json(index):
        case {"weight_map": dict(shards)}:
            return shards
    raise LiLiCorrError(f"{index} has no `weight_map`. Download or save the model again.")


def _from_safetensors(file: Path) -> Shapes:
    with explaining_damage(file), safe_open(file, "pt") as stored:
        names = stored.keys()
        return {name: tuple(stored.get_slice(name).get_shape()) for name in names}


def _from_torch(file: Path) -> Shapes:
    try:
        saved = torch.load(file, map_location="meta", weights_only=True)
        return {name: tuple(tensor.shape) for name, tensor in saved.items()}
    except Exception as error:  # A damaged archive raises nearly anything.
        refuse_pointer(file)
        raise LiLiCorrError(
            f"{file} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Download or save it again."
        ) from None
