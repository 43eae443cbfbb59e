"""A model is downloaded before its server starts, where a failure would be a long traceback."""

from pathlib import Path

from sglang_lilicorr.errors import LiLiCorrError


def download(model: str) -> None:
    """Nothing happens for a folder, or for a Hub id that is in the cache."""
    from httpx import HTTPError
    from huggingface_hub import snapshot_download

    if Path(model).exists():
        return
    patterns = ["config.json", "tokenizer*.json", "*.safetensors"]
    try:
        snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
    except (HTTPError, OSError, ValueError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise LiLiCorrError(
            f"{model} is no folder, and cannot be downloaded from the Hugging Face Hub: {cause} "
            "Check the name and the connection, or set HF_ENDPOINT to a mirror."
        ) from None
