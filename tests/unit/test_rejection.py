"""A sampled chain emits the target's distribution, and keeps as much as theory allows."""

import pytest
import torch
from scipy.stats import chisquare
from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch

from sglang_lilicorr.drafting.accept import accept
from sglang_lilicorr.drafting.lattice import Lattice
from sglang_lilicorr.drafting.rejection import reject_or_keep, sample_chain, softmax_within
from sglang_lilicorr.kernels.filters import Filters

DRAWS, VOCAB = 40_000, 5


@pytest.mark.parametrize("candidates", [[[0, 1, 2], [1, 3, 4]], [[0, 0, 2], [4, 4, 4]]])
def test_the_output_is_the_targets_markov_chain(candidates):
    torch.manual_seed(0)
    target, steps = torch.randn(VOCAB, VOCAB).softmax(-1), torch.randn(2, 3, 3).log_softmax(-1)
    candidates, bonus_tokens = torch.tensor(candidates), torch.zeros(DRAWS, dtype=torch.long)
    lattice = Lattice(candidates.expand(DRAWS, -1, -1), steps.expand(DRAWS, -1, -1, -1))
    heat = torch.full((DRAWS, 1), 0.7)
    chain, proposal = sample_chain(bonus_tokens, lattice, 3, heat, torch.rand(DRAWS, 2, 3))
    target_tokens = reject_or_keep(target[chain.tokens], chain.tokens, proposal)
    path = accept(chain, target_tokens, torch.zeros_like(target_tokens), bonus_tokens)

    text = path.tokens
    for place in (1, 2):  # Plain decoding goes on where the path ends.
        plain = torch.multinomial(target[text[:, place - 1]], 1)[:, 0]
        text[:, place] = torch.where(path.lengths > place, text[:, place], plain)
    counts = torch.bincount((text * torch.tensor([25, 5, 1])).sum(1), minlength=125)
    expected = (target[0][:, None, None] * target[:, :, None] * target).flatten().double()
    assert chisquare(counts, expected / expected.sum() * DRAWS).pvalue > 1e-3

    q = torch.zeros(VOCAB).index_add(0, candidates[0], (steps[0, 0] / 0.7).softmax(0))
    kept = (path.lengths > 1).float().mean()
    assert kept == pytest.approx(torch.minimum(q, target[0]).sum().item(), abs=0.01)


def test_truncation_is_sglangs():
    probs = (2 * torch.randn(4, 50, generator=torch.Generator().manual_seed(0))).softmax(-1)
    top_ks, top_ps = torch.tensor([3, 2**30, 20, 1]), torch.tensor([1.0, 0.8, 0.6, 0.1])
    _, weights, tokens, _ = top_k_top_p_min_p_sampling_from_probs_torch(
        probs, top_ks, top_ps, None, False, None, None, return_filtered_probs=True
    )
    expected = torch.zeros_like(probs).scatter(1, tokens.long(), weights / weights.sum(1, True))
    filters = Filters(top_ks, top_ps, torch.zeros(4))
    within = softmax_within(2 * probs.log()[:, None], torch.full((4, 1), 2.0), filters)
    torch.testing.assert_close(within[:, 0], expected)
