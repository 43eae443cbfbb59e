"""`custom_params: {"speculate": false}` gives a request one token a step, as in plain decoding."""

import torch

from sglang_lilicorr.interfaces import Request
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.tree.growth import Tree

KEY = "speculate"


def speculates(req: Request) -> bool:
    return (req.sampling_params.custom_params or {}).get(KEY) is not False


def acceptable(tree: Tree, reqs: list[Request]) -> Tree:
    """The target draws no token -1, so it accepts no draft of a request that has switched off."""
    if all(is_on := [speculates(req) for req in reqs]):
        return tree
    rows = upload(is_on, tree.tokens.device, torch.bool).unsqueeze(1)
    return tree._replace(tokens=tree.tokens.where(rows, -1))
