"""A model is downloaded before its server starts, where a failure would be a long traceback."""

from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError

_OPTIONAL = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")


def download(model: str) -> Path:
    """The model's folder. Files are fetched by name, since some mirrors give no listing."""
    from httpx import HTTPError
    from huggingface_hub import hf_hub_download

    from sglang_lilicorr.checkpoint.target_files import TargetFiles

    if Path(model).exists():
        return Path(model)
    files = TargetFiles(model)
    try:
        folder = Path(hf_hub_download(model, "config.json")).parent
        for name in files.weight_names():
            hf_hub_download(model, name)
    except (HTTPError, OSError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise LiLiCorrError(
            f"{model} is no folder, and cannot be downloaded from the Hugging Face Hub: {cause} "
            "Check the name and the connection, or set HF_ENDPOINT to a mirror."
        ) from None
    for name in _OPTIONAL:
        files.find(name)
    return folder
