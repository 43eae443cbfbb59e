"""The drafter's part of the LM head."""

import torch

from sglang_lilicorr.kernels.top_k import top_k
from sglang_lilicorr.tree.shortlist import Shortlist


def offered(shortlist, weight):
    """Its tokens, each of which must have the whole head's logit."""
    hidden = torch.randn(1, weight.shape[1])
    logits = shortlist.logits(hidden)
    best = shortlist.with_ids(top_k(logits, logits.shape[1]))
    torch.testing.assert_close(best.logits, (hidden @ weight.T).gather(1, best.tokens))
    assert len(best.tokens.unique()) == logits.shape[1]
    return set(best.tokens[0].tolist())


def test_it_holds_the_common_tokens_and_the_latest_rare_ones():
    torch.manual_seed(0)
    weight = torch.randn(160, 8)
    shortlist = Shortlist(weight)
    assert offered(shortlist, weight) == set(range(30))
    shortlist.add(torch.tensor([3, 159, 77, 3, 1000, 52, 62]))  # The last two have one place.
    assert len(offered(shortlist, weight) & {52, 62}) == 1
    shortlist.add(torch.tensor([87]))
    assert offered(shortlist, weight) & {*range(20), 77, 87, 159} == {*range(20), 87, 159}
    shortlist.forget()
    assert offered(shortlist, weight) == set(range(30))
