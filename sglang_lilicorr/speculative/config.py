"""All that a scheduler process's decode steps depend on. It is made once, and never changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sglang_lilicorr.checkpoint.config import DrafterConfig
from sglang_lilicorr.interfaces import LayerKind
from sglang_lilicorr.speculative.shape import DraftShape


class RecordingConfig(NamedTuple):
    folder: Path
    cap: int
    """In bytes."""
    writers: int


@dataclass(frozen=True)
class SpeculativeConfig:
    drafter: DrafterConfig
    layer_kind: LayerKind
    shape: DraftShape
    widths: tuple[int, ...]
    """What a step can have, from the narrowest."""
    window: int | None
    """The drafter attends to so many of a request's latest tokens."""
    shares_kv: bool
    """Whether KV leaves for host memory or another server, and arrives from there."""
    uses_head: bool
    uses_lookup: bool
    calibrates: bool
    uses_shortlist: bool | None
    """None leaves it to the size of the LM head."""
    uses_mrope: bool
    log_interval: int
    check_command: str
    """The `lilicorr check` for this target and drafter."""
    recording: RecordingConfig | None = None

    @property
    def draft_tokens(self) -> int:
        """Of each request, in a forward of the draft model."""
        return self.shape.block - self.drafter.sample_from_anchor
