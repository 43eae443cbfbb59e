"""This is the interface of a ring of draft KV, which only SGLang 1.0 can provide."""

from typing import Protocol

from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch import Tensor


class Ring(Protocol):
    """A ring holds only the window's KV of a drafter whose layers all slide, in separate slots."""

    min_pos: Tensor
    """For each row, the end of the request's cached prefix. The ring has nothing before that."""

    def locs(self, rows: Tensor, positions: Tensor, /) -> Tensor:
        """Return the ring's slots for these positions of these rows."""

    def for_prompts(self, batch: ScheduleBatch, positions: Tensor, counts: Tensor) -> Tensor:
        """Return the slots for a prefill's chunk.

        A token that a later one of the chunk would overwrite gets the padding slot.
        """
