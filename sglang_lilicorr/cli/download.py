"""Downloads a model before its server starts, where a failure would give a long traceback."""

from pathlib import Path


def download(model: str) -> Path:
    """The local folder of a model that is given as a path, or as a Hub id to download."""
    from sglang_lilicorr.checkpoint.hub import HubModel

    path = Path(model).expanduser()
    return path if path.exists() else HubModel(model).download()
