"""The drafter as SGLang gets to see it.

SGLang reads a drafter's folder in several places, and by looser rules than ours. So it is given a
folder in its cache, with the configuration in one spelling, and a note of where the weights are.
"""

import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from sglang.srt.environ import envs

from sglang_lilicorr.checkpoint.canonical import Tensors
from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.checkpoint.fit import without_padding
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
_NOTE, _KIND, _TOKENS = "source.json", "architectures", "unpadded_vocab_size"


class StagedTarget(NamedTuple):
    """What the served drafter takes from its target."""

    files: TargetFiles
    dtype: torch.dtype
    context_length: int


def stage(drafter: Path, config: DrafterConfig, target: StagedTarget, is_packed: bool) -> Path:
    """With `is_packed`, SGLang also learns how the weights are quantised."""
    served = {"architectures": [ARCHITECTURE], "dtype": str(target.dtype).removeprefix("torch.")}
    public = public_config(config)
    note = {
        "drafter": str(drafter.absolute()),
        "target": [target.files.source, target.files.revision],
        _TOKENS: config.unpadded_vocab_size,
        _KIND: public[_KIND],
    }
    context = _for_the_context(config, target.context_length)
    files = {"config.json": public | served | context, _NOTE: note}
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


def _for_the_context(config: DrafterConfig, length: int) -> dict[str, int]:
    """The keys under which SGLang lets the drafter run at all of the target's positions.

    It reads `max_sequence_length` first, and then extends the RoPE table. Some kinds of RoPE change
    with `max_position_embeddings`, so that stays, except for the kind that SGLang extends unscaled.
    """
    length = max(length, config.max_position_embeddings)
    scaling = config.rope_scaling or {}
    is_linear = scaling.get("rope_type", scaling.get("type")) == "linear"
    keys = ["max_sequence_length"] + ["max_position_embeddings"] * is_linear
    return dict.fromkeys(keys, length)


def cache_folder() -> Path:
    return Path(envs.SGLANG_CACHE_DIR.get()).expanduser().resolve() / "lilicorr"


def settings(staged: str) -> DrafterConfig:
    """The configuration, without the parts that only the tensors tell."""
    note = read_json(Path(staged, _NOTE))
    config = parse_config(read_json(Path(staged, "config.json")) | {_KIND: note[_KIND]})
    return replace(config, unpadded_vocab_size=note[_TOKENS])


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
    unpadded = without_padding(*stored, note[_TOKENS]) if note[_TOKENS] else stored
    fitted = fit_to(TargetFiles(*note["target"]), *unpadded)
    return Loaded(fitted, path, fingerprint(stored[1]), kv_fingerprint(*stored))
