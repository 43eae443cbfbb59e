"""Single files and tensors of a target, in a folder or on the Hub, without loading the model."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sglang_lilicorr.checkpoint.lfs import refuse_pointer
from sglang_lilicorr.checkpoint.load import read_json
from sglang_lilicorr.errors import LiLiCorrError

_INDEXES = ("model.safetensors.index.json", "quant_model_weights.safetensors.index.json")
_SINGLE_FILES = ("model.safetensors", "quant_model_weights.safetensors")


@dataclass(frozen=True)
class TargetFiles:
    source: str
    revision: str | None = None

    def find(self, name: str) -> Path | None:
        if (root := Path(self.source).expanduser()).exists():
            return root / name if (root / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except (EntryNotFoundError, HFValidationError, OSError):
            return None

    def weight_names(self) -> set[str]:
        index = self.find(_INDEXES[0])
        return {*read_json(index)["weight_map"].values()} if index else {_SINGLE_FILES[0]}

    def tensor(self, suffix: str) -> Tensor | None:
        """The one with the shortest name that ends so."""
        if index := next(filter(None, map(self.find, _INDEXES)), None):
            shards = read_json(index)["weight_map"]
            name = _shortest(list(shards), suffix)
            file = self.find(shards[name]) if name else None
        else:
            file = next(filter(None, map(self.find, _SINGLE_FILES)), None)
        if file is None:
            return None
        try:
            with safe_open(file, "pt") as stored:
                name = _shortest(stored.keys(), suffix)
                return stored.get_tensor(name) if name else None
        except (SafetensorError, OSError) as error:
            refuse_pointer(file)
            raise LiLiCorrError(f"{file} cannot be read ({error}). Download it again.") from None


def _shortest(names: list[str], suffix: str) -> str | None:
    """Of whole parts of a name, outside the layers."""
    ending = (name for name in names if f".{name}".endswith(f".{suffix}") and "layers." not in name)
    return min(ending, key=len, default=None)
