"""A tree's logits are large, so whatever needs a copy of them takes a few requests at a time."""

from torch import Tensor

CHUNK_ROWS = 128
"""About one for each multiprocessor of a GPU."""


def chunks(logits: Tensor) -> list[slice]:
    """The requests of `logits` [N, Q, V], in runs of at most `CHUNK_ROWS` nodes or of one."""
    requests, step = len(logits), max(1, CHUNK_ROWS // logits.shape[1])
    return [slice(start, start + step) for start in range(0, requests, step)]
