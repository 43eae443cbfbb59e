"""The far and the near keys are together what a query may see, each key once."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_lilicorr.speculative.reach import Reach


@settings(max_examples=300)
@given(
    width=st.integers(1, 5),
    window=st.sampled_from([-1, 1, 4, 9, 12, 20]),
    length=st.integers(0, 40),
    behind=st.integers(0, 5),
    is_causal=st.booleans(),
)
def test_each_visible_key_is_read_once(width, window, length, behind, is_causal):
    reach, settled = Reach(width, lag=5, window=window), torch.tensor([max(0, length - behind)])
    table, own = 100 + torch.arange(length + width)[None], torch.ones(1, width, width).byte()
    place = table, torch.tensor([0]), settled, torch.tensor([length])
    (slots,), (visible,) = reach.near(*place, own.tril() if is_causal else own)
    far = list(range(reach.far_start(settled), settled))
    assert len(slots) <= 2 * (5 + width)
    for node in range(width):
        near = (slots[(visible[node] > 0) & (slots >= 0)] - 100).tolist()
        oldest = 0 if window < 0 else max(0, length + node - window)
        assert sorted(far + near) == list(
            range(oldest, length + (node + 1 if is_causal else width))
        )
    if window >= 0:  # Slots before the first query's window may belong to another request.
        assert slots[slots >= 0].min() - 100 >= length - window
