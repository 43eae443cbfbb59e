"""The drafter as SGLang gets to see it.

SGLang reads a drafter's folder in several places, and by looser rules than ours. So it is given a
folder in its cache, with the configuration in one spelling, and a note of where the weights are.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from sglang.srt.environ import envs

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.identity import fingerprint, kv_fingerprint
from sglang_lilicorr.checkpoint.load import load_drafter, read_json
from sglang_lilicorr.checkpoint.packed import packing_of, read_packed
from sglang_lilicorr.checkpoint.parse import parse_config
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.rotation import Fitted, fit_to
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError

ARCHITECTURE = "DFlashDraftModel"
"""SGLang plans for its own class of this name. In our scheduler, ours then takes its place."""
_NOTE, _KIND = "source.json", "architectures"


def stage(
    drafter: Path, config: DrafterConfig, target: TargetFiles, dtype: torch.dtype, is_packed: bool
) -> Path:
    """With `is_packed`, SGLang also learns how the weights are quantised."""
    served = {"architectures": [ARCHITECTURE], "dtype": str(dtype).removeprefix("torch.")}
    note = {"drafter": str(drafter.absolute()), "target": [target.source, target.revision]}
    public = public_config(config)
    files = {"config.json": public | served, _NOTE: note | {_KIND: public[_KIND]}}
    for name, keys in (packing_of(drafter) if is_packed else {}).items():
        files[name] = files.get(name, {}) | keys
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    root = cache_folder()
    staged = root / digest
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not staged.exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                fresh = Path(scratch, digest)
                fresh.mkdir()
                for name, content in files.items():
                    (fresh / name).write_text(json.dumps(content, indent=2))
                save_file({"placeholder": torch.zeros(1)}, fresh / "model.safetensors")
                fresh.rename(staged)
    except OSError as error:
        if not staged.exists():  # Otherwise another server has just staged the same drafter.
            raise LiLiCorrError(
                f"{root} cannot be written ({error.strerror}). "
                "Set SGLANG_CACHE_DIR to a writable folder."
            ) from None
    return staged


def cache_folder() -> Path:
    return Path(envs.SGLANG_CACHE_DIR.get()).expanduser().resolve() / "lilicorr"


def settings(staged: str) -> DrafterConfig:
    """The configuration, without the parts that only the tensors tell."""
    kind = read_json(Path(staged, _NOTE))[_KIND]
    return parse_config(read_json(Path(staged, "config.json")) | {_KIND: kind})


def packed_tensors(staged: Path) -> Tensors:
    return read_packed(Path(read_json(staged / _NOTE)["drafter"]))


class Loaded(NamedTuple):
    fitted: Fitted
    path: str
    fingerprint: str
    kv_fingerprint: str


def load(staged: Path, drafter: str | None = None) -> Loaded:
    """The staged drafter, or another `drafter` for the same target."""
    note = read_json(staged / _NOTE)
    path = str(Path(drafter or note["drafter"]).resolve())
    stored = load_drafter(path)
    fitted = fit_to(TargetFiles(*note["target"]), *stored)
    return Loaded(fitted, path, fingerprint(stored[1]), kv_fingerprint(*stored))
