"""A model is downloaded before its server starts, where a failure would be a long traceback."""

from pathlib import Path


def download(model: str) -> Path:
    """The folder of a model that is given as a path or as a Hub id."""
    from sglang_lilicorr.checkpoint.hub import HubModel

    path = Path(model).expanduser()
    return path if path.exists() else HubModel(model).download()
