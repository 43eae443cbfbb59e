"""Custom logit processors. They are arbitrary Python, and may read the request or keep state.

So each is called as in plain decoding: once a token, in order, and never off the accepted path.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Batch, LogitProcessor, Request, VerifySlots
from sglang_lilicorr.speculative.sampling import dead_ends
from sglang_lilicorr.speculative.state import DraftState
from sglang_lilicorr.speculative.switch import speculates
from sglang_lilicorr.tree.growth import Tree

Draw = Callable[[int, int], int]
"""The token after a node of a request, from the logits as they now are."""
Fail = Callable[[Request, str], None]


def walk(
    batch: Batch,
    processors: Mapping[int, LogitProcessor],
    logits: Tensor,
    tree: Tree,
    slots: VerifySlots,
    state: DraftState,
    draw: Draw,
    fail: Fail,
) -> list[tuple[int, int, int]]:
    """Process `logits` [N, Q, V] in place. Return each visited request, node and drawn token."""
    info, drawn = batch.sampling_info, []
    tokens, parents, lengths = (x.tolist() for x in (tree.tokens, tree.parents, slots.lengths))
    for row, processor in processors.items():
        req = batch.reqs[row]
        if req.finished() or req.to_finish:
            continue
        children: dict[tuple[int, int], int] = {}
        for child in range(1, slots.width if speculates(req) else 1):
            children.setdefault((parents[row][child], tokens[row][child]), child)
        known = len(req.output_ids)
        req.output_ids.extend(
            state.pending_output_ids(req, slots.rows[row], lengths[row], tokens[row][0])
        )
        node: int | None = 0
        while node is not None:
            own = logits[row, node : node + 1]
            _process(processor, own, req, fail)
            if dead_ends.clear(own.unsqueeze(0), info.temperatures[row]):
                own.fill_(torch.nan)  # For the step's own search for dead ends.
                break
            token = draw(row, node)
            drawn.append((row, node, token))
            req.output_ids.append(token)
            node = children.get((node, token))
        del req.output_ids[known:]
    return drawn


def apply(
    logits: Tensor, processors: Mapping[int, LogitProcessor], reqs: list[Request], fail: Fail
) -> None:
    """To a prefill's `logits` [N, V]."""
    for row, processor in processors.items():
        _process(processor, logits[row : row + 1], reqs[row], fail)


def _process(processor: LogitProcessor, logits: Tensor, req: Request, fail: Fail) -> None:
    """A processor that fails leaves its request no token."""
    try:
        logits.copy_(processor(logits.clone(), [req.sampling_params.custom_params]))
    except Exception as error:
        logits.fill_(torch.nan)
        fail(req, f"The custom_logit_processor failed: {error!r}.")
