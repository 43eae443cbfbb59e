"""Reads single files and tensors of a target, without loading the whole model."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import safe_open
from torch import Tensor

from sglang_lilicorr.checkpoint.load import explaining_damage, read_json

_INDEXES = ("model.safetensors.index.json", "quant_model_weights.safetensors.index.json")
_SINGLE_FILES = ("model.safetensors", "quant_model_weights.safetensors")


@dataclass(frozen=True)
class TargetFiles:
    """The files of a target, whose `source` is a folder or a Hub id."""

    source: str
    revision: str | None = None

    def find(self, name: str) -> Path | None:
        """Return a file's path, downloading it if needed, or None if it cannot be had."""
        if (root := Path(self.source).expanduser()).exists():
            return root / name if (root / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except (EntryNotFoundError, HFValidationError, OSError):
            return None

    def tensor(self, suffix: str) -> Tensor | None:
        """Return the tensor outside the layers whose name ends in `suffix`, if there is one."""
        if index := self._find_first(_INDEXES):
            shards = read_json(index)["weight_map"]
            name = _best_match(list(shards), suffix)
            file = self.find(shards[name]) if name else None
        else:
            file = self._find_first(_SINGLE_FILES)
        if file is None:
            return None
        with explaining_damage(file), safe_open(file, "pt") as stored:
            name = _best_match(stored.keys(), suffix)
            return stored.get_tensor(name) if name else None

    def _find_first(self, names: tuple[str, ...]) -> Path | None:
        return next(filter(None, map(self.find, names)), None)


def _best_match(names: list[str], suffix: str) -> str | None:
    """Return the shortest name outside the layers whose last dotted parts are `suffix`."""
    ending = (name for name in names if f".{name}".endswith(f".{suffix}") and "layers." not in name)
    return min(ending, key=len, default=None)
