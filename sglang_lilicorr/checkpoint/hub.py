"""Downloads models from the Hugging Face Hub, also through a mirror that does not list files.

transformers, SGLang and `snapshot_download` all ask for a repository's listing. Where there is
none, we fetch the files by their usual names and give those libraries the folder.
"""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from httpx import HTTPError
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from sglang_lilicorr.errors import LiLiCorrError

_NO_LISTING = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.NOT_IMPLEMENTED,
)
_WEIGHTS = ("model.safetensors", "quant_model_weights.safetensors", "pytorch_model.bin")
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_model_description.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class HubModel:
    """A repository on the Hub. Its files go to the Hub client's cache."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None

    def loadable(self, with_weights: bool = True) -> str:
        """Return what transformers or SGLang can load: the name, or without a listing the folder.

        The name may also be a local path, which is returned as it is.
        """
        if Path(self.name).expanduser().exists() or not self.refuses_listing():
            return self.name
        return str(self.download(with_weights))

    def refuses_listing(self) -> bool:
        """True if the Hub answers, but will not list this repository. It may not exist at all."""
        try:
            HfApi().model_info(self.name, revision=self.revision)
            HfApi().list_repo_files(self.name, revision=self.revision)
        except HfHubHTTPError as error:
            return error.response.status_code in _NO_LISTING
        except (HTTPError, OSError, ValueError):
            # This is not a Hub id, or the Hub is out of reach. The libraries then use their cache.
            return False
        return False

    def fetch(self, file: str) -> Path:
        """Download one file unless it is cached, and return its path."""
        return Path(
            hf_hub_download(self.name, file, revision=self.revision, cache_dir=self.cache_dir)
        )

    def fetch_existing(self, files: Iterable[str]) -> list[Path]:
        """Fetch those of `files` that the repository has."""

        def fetch_if_there(file: str) -> Path | None:
            try:
                return self.fetch(file)
            except (EntryNotFoundError, HfHubHTTPError):
                return None

        with ThreadPoolExecutor(len(_SETTINGS) + len(_TOKENIZER)) as pool:
            return [path for path in pool.map(fetch_if_there, files) if path]

    def fetch_weights(self, usual_names: Iterable[str] = _WEIGHTS) -> Path:
        """Fetch the first of `usual_names` that is there, whole or in shards. Return the folder."""
        failures = []
        for name in usual_names:
            try:
                return self.fetch(name).parent
            except (EntryNotFoundError, HfHubHTTPError) as error:
                failures.append(error)
            for index in self.fetch_existing([f"{name}.index.json"]):
                weight_map = json.loads(index.read_bytes())["weight_map"]
                for shard in sorted(set(weight_map.values())):
                    self.fetch(shard)
                return index.parent
        raise failures[0]

    def download(self, with_weights: bool = True) -> Path:
        """Fetch a language model's files by name, and return their folder."""
        with self.explaining_failure():
            folder = self.fetch("config.json" if with_weights else "tokenizer_config.json").parent
            if with_weights:
                self.fetch_weights()
            self.fetch_existing([*_SETTINGS, *_TOKENIZER])
            self._fetch_code(folder)
        return folder

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Turn the Hub client's errors into one line that names the cause and the fix."""
        try:
            yield
        except (HTTPError, OSError, ValueError) as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise LiLiCorrError(
                f"{self.name} is not a folder, and cannot be downloaded from the Hugging Face Hub: "
                f"{cause} Check the name and the connection, or set HF_ENDPOINT to a mirror."
            ) from None

    def _fetch_code(self, folder: Path) -> None:
        """Fetch the modules that `--trust-remote-code` would import. Nothing is run."""
        wanted = {module for name in _SETTINGS for module in _mapped_modules(folder / name)}
        asked: set[str] = set()
        while new := wanted - asked:
            # This import is slow, and most models have no code of their own.
            from transformers.dynamic_module_utils import get_relative_imports

            asked |= new
            for file in self.fetch_existing(f"{module}.py" for module in new):
                wanted.update(get_relative_imports(file))


def _mapped_modules(settings: Path) -> set[str]:
    """Return the modules of this repository that a settings file names in its `auto_map`."""
    if not settings.exists():
        return set()
    auto_map = json.loads(settings.read_bytes()).get("auto_map")
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map or ()
    classes = []
    for entry in entries:
        classes += entry if isinstance(entry, list) else [entry]
    # A name such as `owner/repository--module.Class` points to another repository.
    return {name.rpartition(".")[0] for name in classes if name and "--" not in name}
