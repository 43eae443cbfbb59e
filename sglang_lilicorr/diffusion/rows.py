"""A forward's rows. Each is one block of one request, and a request may have several.

A row attends to itself and to its request's earlier slots. Where a layer's KV is stored before it
is read, those may be other rows of the same forward. So a prompt's blocks, and a finished block
whose KV is stale, ride along with the next block's first step, in the same graph.
"""

from collections.abc import Mapping

from sglang_lilicorr.diffusion.progress import Progress
from sglang_lilicorr.interfaces import Request, Row

_TOKENS_A_FORWARD = 512


def most_rows(requests: int, block_size: int, lookahead: int | None) -> int:
    """Enough for each request's step, commit and fixed guesses, and for a stretch of a prompt."""
    guessed = lookahead + 1 if lookahead else 0
    return max((2 + guessed) * requests, _TOKENS_A_FORWARD // block_size)


def schedule_rows(
    progress: Mapping[Request, Progress], limit: int, each: int
) -> tuple[list[Row], list[Row]]:
    """The rows that take a step, and those that only store KV: `limit` in all, `each` a request.

    The shortest backlog goes first, so a long prompt holds up nobody's decoding.
    """
    stepping: list[Row] = []
    storing: list[Row] = []
    for req in sorted(progress, key=lambda one: progress[one].block.start - progress[one].stored):
        block, stored = progress[req].block, progress[req].stored
        size, room = len(block.tokens), min(each, limit - len(stepping) - len(storing))
        for start in range(stored, block.end, size)[:room]:
            if start == block.start:
                stepping.append(Row(req, start, block.tokens))
            else:
                storing.append(Row(req, start, req.full_untruncated_fill_ids[start : start + size]))
    return stepping, storing


def schedule_causal_rows(
    progress: Mapping[Request, Progress], limit: int
) -> tuple[list[Row], list[Row]]:
    """For a model that reads known text causally. A block waits until all of that is stored.

    A prompt's last row may reach into the block. Nothing sees that part, and it is overwritten.
    """
    stepping: list[Row] = []
    storing: list[Row] = []
    for req in sorted(progress, key=lambda one: progress[one].block.start - progress[one].stored):
        block, stored = progress[req].block, progress[req].stored
        size, room = len(block.tokens), limit - len(stepping) - len(storing)
        if stored == block.start and room:
            stepping.append(Row(req, stored, block.tokens))
        for start in range(stored, block.start, size)[:room]:
            tokens = req.full_untruncated_fill_ids[start : start + size]
            storing.append(Row(req, start, tokens, is_causal=True))
    return stepping, storing
