"""The far and the near keys are together what a query may see, each key once."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_lilicorr.speculative.key_split import KeySplit, in_chunks, near_in_window
from sglang_lilicorr.tree.growth import ancestors_of


@settings(max_examples=300)
@given(
    width=st.integers(1, 5),
    window=st.sampled_from([-1, 1, 4, 9, 12, 20]),
    length=st.integers(0, 40),
    behind=st.integers(0, 5),
    is_causal=st.booleans(),
)
def test_each_visible_key_is_read_once(width, window, length, behind, is_causal):
    reach, settled = KeySplit(width, lag=5, window=window), torch.tensor([max(0, length - behind)])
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


TREES = st.lists(st.floats(0, 0.99), min_size=2, max_size=7).map(
    lambda shares: torch.tensor([[int(share * node) for node, share in enumerate(shares)]])
)


@settings(max_examples=300)
@given(
    parents=TREES,
    window=st.sampled_from([1, 4, 7, 20, 99]),
    length=st.integers(1, 40),
    library=st.sampled_from(["FlashInfer", "FlashAttention", None]),
)
def test_a_trees_window_goes_by_depth(parents, window, length, library):
    width = parents.shape[1]
    own, table = ancestors_of(parents, width).byte(), 100 + torch.arange(50)[None]
    rows, lengths, has_far = torch.tensor([0]), torch.tensor([length]), window >= width
    if library == "FlashInfer":
        reach, settled = KeySplit(width, lag=5, window=window), (lengths - 2).clamp(min=0)
        (slots,), (visible,) = reach.near(table, rows, settled, lengths, own)
    else:
        has_far &= bool(library)
        (slots,), (visible,) = near_in_window(table, rows, lengths, own, window, has_far)
    for node in range(width):
        far = range(max(0, length + node - window), length) if has_far else ()
        if library == "FlashInfer":
            far = range(reach.far_start(settled), settled)
        near = (slots[(visible[node] > 0) & (slots >= 0)] - 100).tolist()
        text = [*range(length), *(length + own[0, node].nonzero()[:, 0]).tolist()]
        assert sorted([*far, *near]) == text[-window - 1 :]


def test_a_node_in_the_next_chunk_sees_none_of_the_last():
    own = ancestors_of(torch.tensor([[0, 0, 0, 1, 3]]), 5).byte()
    (visible,), (has_left,) = in_chunks(torch.tensor([6]), own, chunk=8)
    assert has_left.tolist() == [False, False, False, True, True]
    assert [row.nonzero()[:, 0].tolist() for row in visible] == [[0], [0, 1], [0, 2], [3], [3, 4]]
