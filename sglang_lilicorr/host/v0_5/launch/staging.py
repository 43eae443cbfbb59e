"""The drafter as SGLang gets to see it.

SGLang reads a drafter's folder in several places, and by looser rules than ours. So it is given a
folder in its cache, with the configuration in one spelling, and a note of where the weights are.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from sglang.srt.environ import envs

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.load import load_drafter, read_json
from sglang_lilicorr.checkpoint.parse import ARCHITECTURES, parse_config
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.checkpoint.rotation import Fitted, fit_to
from sglang_lilicorr.checkpoint.target_files import TargetFiles
from sglang_lilicorr.errors import LiLiCorrError

ARCHITECTURE = "LiLiCorrTreeDraftModel"
"""Our model class in SGLang."""
_NOTE = "source.json"


def stage(drafter: Path, config: DrafterConfig, target: TargetFiles, dtype: torch.dtype) -> Path:
    served = {"architectures": [ARCHITECTURE], "dtype": str(dtype).removeprefix("torch.")}
    note = {"drafter": str(drafter.absolute()), "target": [target.source, target.revision]}
    files = {"config.json": public_config(config) | served, _NOTE: note | {"kind": config.kind}}
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    root = Path(envs.SGLANG_CACHE_DIR.get()).expanduser().resolve() / "lilicorr"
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


def settings(staged: str) -> DrafterConfig:
    """The configuration, without the parts that only the tensors tell."""
    architecture = ARCHITECTURES[read_json(Path(staged, _NOTE))["kind"]]
    return parse_config(read_json(Path(staged, "config.json")) | {"architectures": [architecture]})


def load(staged: Path) -> Fitted:
    note = read_json(staged / _NOTE)
    return fit_to(TargetFiles(*note["target"]), *load_drafter(note["drafter"]))
