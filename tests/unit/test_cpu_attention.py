"""The CPU platform's attention against one softmax for each token."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_lilicorr.cpu.attention import Attention, Layer
from sglang_lilicorr.cpu.attention_torch import plan
from sglang_lilicorr.cpu.sequences import Visibility, sequences_of
from sglang_lilicorr.tree.growth import ancestors_of

SIZES = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 4)), min_size=1, max_size=4)


@pytest.mark.parametrize("attend", [Attention.natively, Attention.in_torch])
@given(
    sizes=SIZES,
    kind=st.sampled_from(["causal", "block", "mask"]),
    window=st.sampled_from([-1, 3]),
    cap=st.sampled_from([0.0, 2.0]),
    has_sinks=st.booleans(),
)
def test_equals_dense_attention(attend, sizes, kind, window, cap, has_sinks):
    torch.manual_seed(0)
    cached, new = torch.tensor(sizes).T
    req_to_token, rows = torch.randperm(80).int().view(5, 16), torch.randperm(5)[: len(sizes)]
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
    attention = Attention(sequences_of(req_to_token, rows, cached, new, mask))
    output = attend(attention, queries, Layer(keys, values, visibility, 0.3, cap, sinks))
    torch.testing.assert_close(output, torch.stack(expected))


@given(
    sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(1, 40)), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (9, 3), (16, 1)]),
    head_sizes=st.sampled_from([(64, 64), (24, 13)]),
    visibility=st.builds(
        Visibility, st.booleans(), st.sampled_from([-1, 37]), st.sampled_from([0, 24])
    ),
    has_mask=st.booleans(),
    has_map=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_kernel_equals_its_twin(sizes, heads, head_sizes, visibility, has_mask, has_map, dtype):
    """Across blocks of keys and tasks of queries, and with values that are part of the keys."""
    torch.manual_seed(0)
    cached, new = torch.tensor(sizes).T
    table, rows = torch.randperm(520).int().view(4, 130), torch.randperm(4)[: len(sizes)]
    keys = torch.randn(520, heads[1], head_sizes[0]).to(dtype)
    queries = torch.randn(int(new.sum()), heads[0] + 1, head_sizes[0]).to(dtype)[:, 1:]
    mask = ancestors_of((torch.rand(len(sizes), 40) * torch.arange(40)).long(), 40).byte()
    attention = Attention(sequences_of(table, rows, cached, new, mask if has_mask else None))
    slot_map = torch.randperm(520) if has_map else None
    layer = Layer(keys, keys[..., : head_sizes[1]], visibility, 0.1, slot_map=slot_map)
    exact = layer._replace(keys=layer.keys.float(), values=layer.values.float())
    expected = attention.in_torch(queries.float(), exact).to(dtype)
    torch.testing.assert_close(attention.natively(queries, layer), expected)


@pytest.mark.parametrize(("row", "cached", "slot"), [(2, 3, 0), (0, 8, 0), (0, 3, 16), (0, 3, -2)])
def test_the_kernel_reads_nothing_outside_its_tensors(row, cached, slot):
    table, caches = torch.full((2, 8), slot, dtype=torch.int32), torch.zeros(2, 16, 1, 8)
    attention = Attention(sequences_of(table, torch.tensor([row]), torch.tensor([cached]), 1, None))
    with pytest.raises(RuntimeError, match="out of range"):
        attention(torch.zeros(1, 1, 8), Layer(*caches, Visibility(True, -1), 1.0))


def test_a_short_extend_costs_its_own_rows_and_short_neighbours_stay_short():
    cached, table = torch.tensor([4000, 10, 12]), torch.zeros(3, 4096)
    causal = Visibility(True, -1)
    groups = plan(
        sequences_of(table, torch.arange(3), cached, 16, None), causal, None, torch.float32
    )
    assert [group.bias.shape for group in groups] == [(1, 1, 16, 4016), (2, 1, 16, 28)]
