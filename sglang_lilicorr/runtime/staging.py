"""The drafter as SGLang gets to see it.

SGLang reads a drafter's folder in several places, and by looser rules than ours. So it is given a
folder in its cache, with the configuration in one canonical spelling and links to the weights.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from sglang.srt.environ import envs

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.load import weight_files
from sglang_lilicorr.checkpoint.parse import SERVED_ARCHITECTURE
from sglang_lilicorr.checkpoint.public import public_config
from sglang_lilicorr.errors import LiLiCorrError


def stage(folder: Path, config: DrafterConfig, dtype: torch.dtype) -> Path:
    served = public_config(config) | {
        "architectures": [SERVED_ARCHITECTURE],
        "dtype": str(dtype).removeprefix("torch."),
    }
    text = json.dumps(served, indent=2)
    links = {file.name: file.resolve() for file in weight_files(folder)}
    digest = hashlib.sha256(repr((text, links)).encode()).hexdigest()[:16]
    root = Path(envs.SGLANG_CACHE_DIR.get()).expanduser().resolve() / "lilicorr"
    staged = root / digest
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not staged.exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                fresh = Path(scratch, digest)
                fresh.mkdir()
                (fresh / "config.json").write_text(text)
                for name, file in links.items():
                    (fresh / name).symlink_to(file)
                fresh.rename(staged)
    except OSError as error:
        if not staged.exists():  # Otherwise another server has just staged the same drafter.
            raise LiLiCorrError(
                f"{root} cannot be written ({error.strerror}). "
                "Set SGLANG_CACHE_DIR to a writable folder."
            ) from None
    return staged
