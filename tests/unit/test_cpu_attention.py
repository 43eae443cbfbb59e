"""The CPU platform's attention against one softmax for each token."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_lilicorr.cpu.attention import Visibility, attend, plan
from sglang_lilicorr.drafting.tree import ancestors_of

SIZES = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 4)), min_size=1, max_size=4)


@given(
    sizes=SIZES,
    kind=st.sampled_from(["causal", "block", "mask"]),
    window=st.sampled_from([-1, 3]),
    cap=st.sampled_from([0.0, 2.0]),
    has_sinks=st.booleans(),
)
def test_equals_dense_attention(sizes, kind, window, cap, has_sinks):
    torch.manual_seed(0)
    cached, new = torch.tensor(sizes).T
    req_to_token, rows = torch.randperm(80).view(5, 16), torch.randperm(5)[: len(sizes)]
    keys, values = torch.full((2, 80, 2, 8), torch.nan)
    queries, sinks = torch.randn(int(new.sum()), 4, 8), torch.randn(4) if has_sinks else None

    expected = []
    mask = ancestors_of((torch.rand(len(sizes), 4) * torch.arange(4)).long(), 4)
    for row, own, (start, count) in zip(rows, mask, sizes, strict=True):
        slots = req_to_token[row, : start + count]
        keys[slots], values[slots] = torch.randn(2, len(slots), 2, 8)
        key = torch.arange(len(slots))
        for position in range(start, start + count):
            masked = torch.cat([key[:start] >= 0, own[position - start, :count]])
            visible = {"causal": key <= position, "block": key >= 0, "mask": masked}[kind]
            seen = slots[visible & (key >= position - window) if window >= 0 else visible]
            if kind == "mask" and window >= 0:
                seen = slots[visible][-window - 1 :]
            k, v = (cache[seen].repeat_interleave(2, dim=1) for cache in (keys, values))
            scores = torch.einsum("hd,khd->hk", queries[len(expected)], k) * 0.3
            weights = (cap * (scores / cap).tanh() if cap else scores).exp()
            total = weights.sum(-1) + (sinks.exp() if has_sinks else 0)
            expected.append(torch.einsum("hk,khd->hd", weights / total[:, None], v))

    mask = mask.byte() if kind == "mask" else None
    visibility = Visibility(kind != "block", window)
    groups = plan(req_to_token, rows, cached, new, mask, visibility, None, torch.float32)
    output = attend(groups, queries, keys, values, 0.3, cap, sinks)
    torch.testing.assert_close(output, torch.stack(expected))


def test_a_short_extend_costs_its_own_rows_and_short_neighbours_stay_short():
    cached, table = torch.tensor([4000, 10, 12]), torch.zeros(3, 4096)
    causal = Visibility(True, -1)
    groups = plan(table, torch.arange(3), cached, 16, None, causal, None, torch.float32)
    assert [group.bias.shape for group in groups] == [(1, 1, 16, 4016), (2, 1, 16, 28)]
