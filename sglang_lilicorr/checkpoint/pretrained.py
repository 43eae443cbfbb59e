"""Builds the arguments with which transformers loads a target."""

from pathlib import Path

from sglang_lilicorr.checkpoint.gguf_read import is_gguf
from sglang_lilicorr.checkpoint.hub import HubModel


def pretrained_arguments(path: str, trust_remote_code: bool) -> dict[str, str | bool]:
    """Return the keyword arguments of `from_pretrained` for a folder, a Hub id or a GGUF file."""
    arguments: dict[str, str | bool] = {"trust_remote_code": trust_remote_code}
    file = Path(path).expanduser()
    if is_gguf(file):
        # transformers takes a GGUF file's folder and its name separately.
        arguments["pretrained_model_name_or_path"] = str(file.parent)
        arguments["gguf_file"] = file.name
    else:
        arguments["pretrained_model_name_or_path"] = HubModel(path).loadable()
    return arguments
