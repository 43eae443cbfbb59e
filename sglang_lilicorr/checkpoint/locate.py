"""Finds a drafter's files on this machine, given a path or a Hub id."""

from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import HFValidationError

from sglang_lilicorr.checkpoint.hub import HubModel
from sglang_lilicorr.errors import LiLiCorrError

MASK_FILE = "mask_embedding.pt"


def locate(source: str | Path, revision: str | None = None) -> Path:
    """Return the drafter's folder, or its single weights file. A Hub id is downloaded first."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(str(source), revision)
    if path.name == "config.json":
        return path.parent
    if path.is_dir() and not any(path.glob("*.safetensors")):
        names = [file.name for file in path.glob("*.gguf")]
        return path / _only_gguf_file(names, source) if names else path
    return path


def _download(source: str, revision: str | None) -> Path:
    try:
        if source.endswith(".gguf") and source.count("/") > 1:
            owner, name, file = source.split("/", 2)
            return Path(hf_hub_download(f"{owner}/{name}", file, revision=revision))
        if (model := HubModel(source, revision)).refuses_listing():
            return _download_by_name(model)
        patterns = ["config.json", "*.safetensors", MASK_FILE]
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
        if any(folder.glob("*.safetensors")):
            return folder
        listing = list_repo_files(source, revision=revision)
        names = [name for name in listing if name.endswith(".gguf")]
        if not names:
            return folder
        return Path(hf_hub_download(source, _only_gguf_file(names, source), revision=revision))
    except (HFValidationError, OSError) as error:
        raise LiLiCorrError(
            f"The drafter {source} is neither a folder nor a Hub model that can be downloaded. "
            "Check the path or the id; name a GGUF file as OWNER/NAME/FILE.gguf. "
            f"The Hub client said: {error}"
        ) from None


def _download_by_name(model: HubModel) -> Path:
    """Download a drafter from a mirror that does not list a repository's files."""
    folder = model.fetch("config.json").parent
    model.fetch_weights(["model.safetensors"])
    model.fetch_existing([MASK_FILE])
    return folder


def _only_gguf_file(names: list[str], source: str | Path) -> str:
    if len(names) > 1:
        raise LiLiCorrError(
            f"{source} has several GGUF files. Add a slash and the name of one of them: "
            f"{', '.join(sorted(names))}."
        )
    return names[0]
