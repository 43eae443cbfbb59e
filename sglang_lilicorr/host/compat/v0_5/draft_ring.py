"""This version has no ring of draft KV, so the drafter always uses the target's slot ids."""

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

from sglang_lilicorr.host.compat.ring import Ring
from sglang_lilicorr.speculative.config import SpeculativeConfig

SIZING_FUNCTIONS: tuple[str, ...] = ()
"""With no target here, the patch in `speculative.ring_size` is left out."""


def resolve(_server_args: ServerArgs, _config: SpeculativeConfig, has_kv_store: bool) -> None:
    """There is nothing to choose."""


def is_on() -> bool:
    return False


def slots_per_request(_config: SpeculativeConfig) -> int:
    return 0


def build(_draft: ModelRunner, _config: SpeculativeConfig, _rows: int) -> Ring | None:
    return None
