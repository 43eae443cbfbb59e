"""Lets one request turn speculation off, with `custom_params: {"speculate": false}`.

Such a request gets one token a step, as in plain decoding.
"""

import torch

from sglang_lilicorr.interfaces import Request
from sglang_lilicorr.kernels.transfer import upload
from sglang_lilicorr.tree.growth import Tree

KEY = "speculate"


def speculates(req: Request) -> bool:
    return (req.sampling_params.custom_params or {}).get(KEY) is not False


def reject_where_off(tree: Tree, reqs: list[Request]) -> Tree:
    """Replace the drafts of requests that do not speculate by -1, which the target never draws."""
    is_on = [speculates(req) for req in reqs]
    if all(is_on):
        return tree
    keeps_drafts = upload(is_on, tree.tokens.device, torch.bool).unsqueeze(1)
    return tree._replace(tokens=tree.tokens.where(keeps_drafts, -1))
