"""A ring of draft KV, which this version's pools do not have."""

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.host.speculative.draft_window import Ring
from sglang_lilicorr.speculative.config import SpeculativeConfig


def resolve(_server_args: ServerArgs, _config: SpeculativeConfig) -> None:
    """There is nothing to choose."""


def is_on() -> bool:
    return False


def build(_draft: ModelRunner, _config: SpeculativeConfig, _rows: int) -> Ring | None:
    return None
