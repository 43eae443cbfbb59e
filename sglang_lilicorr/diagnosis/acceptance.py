"""What a server would accept of a text's drafts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_lilicorr.diagnosis.offline import Drafts
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.tree import lookup
from sglang_lilicorr.tree.growth import grow_torch, max_width
from sglang_lilicorr.tree.lattice import Lattice


def accepted(text: Text, drafts: Drafts, width: int, fanout: int, looks_up: bool = False) -> Tensor:
    """[N]: the drafted tokens that the target would accept after each anchor position."""
    lattice, anchors = drafts.lattice, drafts.anchors
    width = min(width, max_width(lattice.tokens.shape[1], fanout))
    if looks_up:
        table = torch.arange(len(text.tokens), device=anchors.device)[None]
        reach = max(width - 1, lattice.tokens.shape[1])
        match = lookup.find_torch(text.tokens, table, torch.zeros_like(anchors), anchors, reach)
        lattice = lookup.graft_torch(lattice, match)
    tree = grow_torch(text.tokens[anchors], Lattice(*lattice), width, fanout)
    truth = F.pad(text.tokens, (0, width), value=-1)[anchors[:, None] + tree.depths]
    is_dead = (tree.ancestors & (tree.tokens != truth).unsqueeze(1)).any(-1)
    return tree.depths.masked_fill(is_dead, 0).amax(1)


def tokens_per_verify(runs: Sequence[Tensor]) -> float:
    """`runs` has `accepted` at every anchor position of each text. A server visits only some."""
    verifies = 0
    for lengths in (run.tolist() for run in runs):
        anchor = 0
        while anchor < len(lengths):
            anchor, verifies = anchor + lengths[anchor] + 1, verifies + 1
    return sum(map(len, runs)) / verifies


def by_slot(all_drafts: Sequence[Drafts], chains: Sequence[Tensor]) -> list[dict[str, float]]:
    """How often a slot's best candidate is right, any of them is, and the chain gets that far."""
    truth, chain = torch.cat([drafts.truth for drafts in all_drafts]), torch.cat(list(chains))
    right = torch.cat([drafts.lattice.tokens for drafts in all_drafts]) == truth.unsqueeze(-1)
    return [
        {
            "best": right[known, slot, 0].float().mean().item(),
            "any": right[known, slot].any(-1).float().mean().item(),
            "reached": (chain[known] > slot).float().mean().item(),
        }
        for slot, known in enumerate((truth >= 0).T)
        if known.any()
    ]
