"""Counts what a server would accept of the trees that were grown along a finished text."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.tree.growth import Tree


def accepted_along(text: Tensor, anchors: Tensor, tree: Tree) -> Tensor:
    """Return how many drafted tokens of each tree match the text after its anchor, as [N]."""
    padded_text = F.pad(text, (0, tree.tokens.shape[1]), value=-1)
    is_wrong = tree.tokens != padded_text[anchors[:, None] + tree.depths]
    is_rejected = (tree.ancestors & is_wrong.unsqueeze(1)).any(-1)
    return tree.depths.masked_fill(is_rejected, 0).amax(1)


def count_verifies(lengths: Tensor) -> int:
    """Walk through a text as a server would, given the accepted length at every position."""
    accepted = lengths.tolist()
    anchor = 0
    verifies = 0
    while anchor < len(accepted):
        anchor += accepted[anchor] + 1
        verifies += 1
    return verifies


def tokens_per_verify(lengths_by_text: Sequence[Tensor]) -> float:
    """The mean of the lengths would be wrong, since a server skips the positions it accepts."""
    return sum(map(len, lengths_by_text)) / sum(map(count_verifies, lengths_by_text))
