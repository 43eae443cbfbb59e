"""Runs custom logit processors, which are arbitrary Python and may read the request or keep state.

So each is called just as in plain decoding: once for each token, in order, and never off the
accepted path. That needs a walk down the tree on the host, with one draw at a time.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Batch, LogitProcessor, Request, VerifySlots
from sglang_lilicorr.speculative.sampling import dead_ends
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.speculative.switch import speculates
from sglang_lilicorr.tree.growth import Tree

Draw = Callable[[int, int], int]
"""Given a request's index in the batch and a node, draws the next token from the current logits."""
Fail = Callable[[Request, str], None]
"""Saves the reason why a request will find no next token."""


class DrawnToken(NamedTuple):
    """Records the token that the walk drew after one node of one request."""

    row: int
    node: int
    token: int


def walk(
    batch: Batch,
    processors: Mapping[int, LogitProcessor],
    logits: Tensor,
    tree: Tree,
    slots: VerifySlots,
    state: DraftState,
    draw: Draw,
    fail: Fail,
) -> list[DrawnToken]:
    """Process `logits` [N, Q, V] in place along each accepted path, and return the draws."""
    tokens = tree.tokens.tolist()
    parents = tree.parents.tolist()
    lengths = slots.lengths.tolist()
    drawn = []
    for row, processor in processors.items():
        req = batch.reqs[row]
        if req.finished() or req.to_finish:
            continue
        children = _children(parents[row], tokens[row]) if speculates(req) else {}

        # A processor may read `output_ids`, so during the walk it holds the whole answer so far.
        scheduler_length = len(req.output_ids)
        bonus_token = tokens[row][0]
        pending = state.pending_output_ids(req, slots.rows[row], lengths[row], bonus_token)
        req.output_ids.extend(pending)
        node: int | None = 0
        while node is not None:
            node_logits = logits[row, node : node + 1]
            _process(processor, node_logits, req, fail)
            if dead_ends.clear(node_logits.unsqueeze(0), batch.sampling_info.temperatures[row]):
                # `clear` has repaired the row. The step's own search for dead ends must find it.
                node_logits.fill_(torch.nan)
                break
            token = draw(row, node)
            drawn.append(DrawnToken(row, node, token))
            req.output_ids.append(token)
            node = children.get((node, token))
        del req.output_ids[scheduler_length:]
    return drawn


def apply(
    logits: Tensor, processors: Mapping[int, LogitProcessor], reqs: list[Request], fail: Fail
) -> None:
    """Process a prefill's `logits` [N, V] in place."""
    for row, processor in processors.items():
        _process(processor, logits[row : row + 1], reqs[row], fail)


def _children(parents: list[int], tokens: list[int]) -> dict[tuple[int, int], int]:
    """Map a node and a token to the child with that token. As in `accept`, the first one counts."""
    children: dict[tuple[int, int], int] = {}
    for child in range(1, len(tokens)):
        children.setdefault((parents[child], tokens[child]), child)
    return children


def _process(processor: LogitProcessor, logits: Tensor, req: Request, fail: Fail) -> None:
    """Call a processor. If it raises, the row becomes a dead end, which ends only this request."""
    try:
        logits.copy_(processor(logits.clone(), [req.sampling_params.custom_params]))
    except Exception as error:
        logits.fill_(torch.nan)
        fail(req, f"The custom_logit_processor failed: {error!r}.")
