"""Counts how many of the drafts along a text a server would accept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_lilicorr.diagnosis.offline import Drafts
from sglang_lilicorr.diagnosis.texts import Text
from sglang_lilicorr.tree import lookup
from sglang_lilicorr.tree.growth import grow_torch, max_width
from sglang_lilicorr.tree.lattice import Lattice, Proposal, lattice_for
from sglang_lilicorr.tree.replay import accepted_along


def accepted_lengths(
    text: Text, drafts: Drafts, width: int, fanout: int, with_lookup: bool = False
) -> Tensor:
    """Return how many drafted tokens the target would accept after each anchor position, as [N]."""
    lattice = lattice_for(Proposal(drafts.lattice, drafts.marginals), fanout)
    anchors = drafts.anchors
    num_slots = lattice.tokens.shape[1]
    width = min(width, max_width(num_slots, fanout))
    if with_lookup:
        # Lookup reads tokens through a table of KV slots. Here, position p is simply slot p.
        slot_table = torch.arange(len(text.tokens), device=anchors.device)[None]
        rows = torch.zeros_like(anchors)
        reach = max(width - 1, num_slots)
        match = lookup.find_torch(text.tokens, slot_table, rows, anchors, reach)
        lattice = lookup.graft_torch(lattice, match)
    tree = grow_torch(text.tokens[anchors], Lattice(*lattice), width, fanout)
    return accepted_along(text.tokens, anchors, tree)


def rates_by_slot(
    drafts_by_text: Sequence[Drafts], chain_lengths: Sequence[Tensor]
) -> list[dict[str, float]]:
    """Return how often a slot's best candidate is right, any is, and the chain gets that far."""
    true_tokens = torch.cat([drafts.true_tokens for drafts in drafts_by_text])
    candidates = torch.cat([drafts.lattice.tokens for drafts in drafts_by_text])
    accepted = torch.cat(list(chain_lengths))
    is_right = candidates == true_tokens.unsqueeze(-1)
    return [
        {
            "best": is_right[is_in_text, slot, 0].float().mean().item(),
            "any": is_right[is_in_text, slot].any(-1).float().mean().item(),
            "reached": (accepted[is_in_text] > slot).float().mean().item(),
        }
        for slot, is_in_text in enumerate((true_tokens >= 0).T)
        if is_in_text.any()
    ]
