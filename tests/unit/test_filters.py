"""Our filters and seeded draws against SGLang's own, which sort the vocabulary."""

import pytest
import torch
from sglang.srt.layers import sampler

from harness.kernels.twins import filter_cases
from sglang_lilicorr.kernels.filters import draw_by_rank, truncate
from sglang_lilicorr.kernels.hashing import murmur3


def by_sorting(probs, filters, seeds, positions):
    """The released draws: min-p, then SGLang's seeded sampler."""
    probs = probs * (probs >= probs.amax(-1, keepdim=True) * filters.min_ps[:, None])
    with torch.compiler.set_stance("force_eager"):
        tokens, weights, order, _ = sampler.top_k_top_p_min_p_sampling_from_probs_torch(
            probs, *filters[:2], None, False, seeds, positions, return_filtered_probs=True
        )
    return tokens.long(), torch.zeros_like(probs).scatter(1, order.long(), weights)


@pytest.mark.parametrize("vocab", [60, 3000])
def test_seeded_draws_and_kept_tokens_are_those_of_a_sort(vocab, monkeypatch):
    monkeypatch.setattr(sampler, "murmur_hash32", murmur3)
    torch.manual_seed(0)
    for _ in range(20):
        probs, filters = filter_cases(vocab)
        rows = torch.arange(len(probs))
        seeds, positions = torch.randint(2**62, rows.shape), torch.randint(10**5, rows.shape)
        tokens, kept = by_sorting(probs, filters, seeds, positions)
        assert torch.equal(draw_by_rank(probs, filters, positions, rows, seeds), tokens)
        truncate(probs, filters)
        assert torch.equal(probs.sort().values, kept.sort().values)
        assert torch.equal(probs[1::2], kept[1::2])  # The rows without ties.
