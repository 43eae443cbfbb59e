"""Chooses a forward's rows. Each is one block of one request, and a request may have several.

A *stepping* row is a block that is being unmasked. A *storing* row is a known block that only needs
its KV: a block of the prompt, or a finished one whose last step changed it.

A row attends to itself and to its request's earlier slots. If the backend stores a layer's KV
before it reads any, those slots may belong to other rows of the same forward. So storing rows need
no forward of their own: they run in the same graph as the next block's first step.
"""

from collections.abc import Mapping

from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.interfaces import Request, Row

_MIN_TOKENS_PER_FORWARD = 512


def most_rows(requests: int, block_size: int, lookahead: int | None) -> int:
    """Return how many rows a forward must have room for.

    Each request needs a stepping row, a storing row and its fixed number of guesses. With few
    requests, there is still room for a good stretch of a prompt.
    """
    # Each guess takes a row, and the one that reaches into the next block may take a second.
    guessed_rows = lookahead + 1 if lookahead else 0
    return max((2 + guessed_rows) * requests, _MIN_TOKENS_PER_FORWARD // block_size)


def schedule_rows(
    progress: Mapping[Request, Progress], limit: int, limit_per_request: int
) -> tuple[list[Row], list[Row]]:
    """Return the stepping rows and the storing rows, at most `limit` in all."""
    stepping: list[Row] = []
    storing: list[Row] = []
    for req in _least_to_store_first(progress):
        block = progress[req].block
        size = len(block.tokens)
        room = min(limit_per_request, limit - len(stepping) - len(storing))
        for start in range(progress[req].stored, block.end, size)[:room]:
            if start == block.start:
                stepping.append(Row(req, start, block.tokens))
            else:
                storing.append(Row(req, start, req.full_untruncated_fill_ids[start : start + size]))
    return stepping, storing


def schedule_causal_rows(
    progress: Mapping[Request, Progress], limit: int
) -> tuple[list[Row], list[Row]]:
    """Do the same for a model that reads its known text causally.

    There a block takes no step until all text before it is stored. A prompt's last row may reach
    into the block. That does no harm, since no earlier token sees that part and it is overwritten.
    """
    stepping: list[Row] = []
    storing: list[Row] = []
    for req in _least_to_store_first(progress):
        block = progress[req].block
        stored = progress[req].stored
        size = len(block.tokens)
        room = limit - len(stepping) - len(storing)
        if stored == block.start and room:
            stepping.append(Row(req, stored, block.tokens))
        for start in range(stored, block.start, size)[:room]:
            tokens = req.full_untruncated_fill_ids[start : start + size]
            storing.append(Row(req, start, tokens, is_causal=True))
    return stepping, storing


def _least_to_store_first(progress: Mapping[Request, Progress]) -> list[Request]:
    """Order the requests so that a long prompt does not hold up those that are decoding."""
    return sorted(progress, key=lambda req: progress[req].block.start - progress[req].stored)
