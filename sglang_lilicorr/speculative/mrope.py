"""Under M-RoPE a drafter's position is the temporal one, which an image advances by less."""

import torch
from torch import Tensor

from sglang_lilicorr.interfaces import Request


def shifts(req: Request, start: int, count: int) -> Tensor:
    """The temporal position less the index, for `count` tokens, and then for the answer."""
    triples = req.multimodal_inputs.mrope_positions if req.multimodal_inputs else None
    if triples is None:
        return torch.zeros(count + 1, dtype=torch.long)
    known = triples.shape[1]
    after = triples.max().cpu().view(1) + 1 - known
    table = torch.cat([triples[0].cpu() - torch.arange(known), after])
    return torch.cat([table[torch.arange(start, start + count).clamp(max=known)], after])
