"""How transformers wants a target named."""

from pathlib import Path

from sglang_lilicorr.checkpoint.gguf_read import is_gguf
from sglang_lilicorr.checkpoint.hub import HubModel


def pretrained_arguments(path: str, trust_remote_code: bool) -> dict[str, str | bool]:
    """It wants a GGUF file's folder and its name apart."""
    file = Path(path).expanduser()
    where: dict[str, str | bool] = {"gguf_file": file.name} if is_gguf(file) else {}
    source = str(file.parent) if where else HubModel(path).loadable()
    return where | {"pretrained_model_name_or_path": source, "trust_remote_code": trust_remote_code}
