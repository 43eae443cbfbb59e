"""Custom logit processors. They are arbitrary Python, and may read the request or keep state.

So each is called as in plain decoding: once a token, in order, and never off the accepted path.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_lilicorr.drafting.tree import Tree
from sglang_lilicorr.runtime.block import Window
from sglang_lilicorr.runtime.memory import DraftMemory

Draw = Callable[[int, int], int]
"""The token after a node of a request, from the logits as they now are."""


def walk(
    batch: Any, logits: Tensor, tree: Tree, window: Window, memory: DraftMemory, draw: Draw
) -> list[tuple[int, int, int]]:
    """Process `logits` [N, Q, V] in place. Return each visited request, node and drawn token."""
    info, drawn = batch.sampling_info, []
    tokens, parents, lengths = (x.tolist() for x in (tree.tokens, tree.parents, window.lengths))
    for entry in info.custom_logit_processor.values():
        for row in entry.rows:
            req = batch.reqs[row]
            if req.finished() or req.to_finish:
                continue
            children: dict[tuple[int, int], int] = {}
            for child in range(1, window.width):
                children.setdefault((parents[row][child], tokens[row][child]), child)
            # Under overlap scheduling, the request lacks the tokens of the step before.
            known = len(req.output_ids)
            text = memory.text(window.rows[row : row + 1], lengths[row])[0]
            unseen = [*text.tolist(), tokens[row][0]][len(req.origin_input_ids) + known :]
            req.output_ids.extend(unseen)
            node: int | None = 0
            while node is not None:
                own = logits[row, node : node + 1]
                own.copy_(entry.processor(own.clone(), [info.custom_params[row]]))
                token = draw(row, node)
                drawn.append((row, node, token))
                req.output_ids.append(token)
                node = children.get((node, token))
            del req.output_ids[known:]
    return drawn
