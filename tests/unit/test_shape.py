import pytest

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.speculative.shape import DraftShape, resolve_shape
from sglang_lilicorr.width.candidates import candidate_widths


def resolve(width=None, depth=None, fanout=None, topk=8, **limit):
    return resolve_shape(width=width, depth=depth, fanout=fanout, slots=7, topk=topk, **limit)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (16, 7, 8)),
        ({"width": 32}, (32, 7, 8)),
        ({"width": 4}, (4, 3, 8)),
        ({"depth": 1}, (9, 1, 8)),
        ({"fanout": 2, "depth": 2}, (7, 2, 2)),
        ({"fanout": 1}, (8, 7, 1)),
        ({"fanout": 1, "depth": 3}, (4, 3, 1)),
        ({"fanout": 1, "width": 5}, (5, 4, 1)),
        ({"topk": 1}, (8, 7, 1)),
        ({"most_nodes": 12}, (12, 7, 8)),
        ({"most_nodes": 4}, (4, 3, 8)),
    ],
)
def test_defaults(flags, expected):
    assert resolve(**flags) == DraftShape(*expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"width": 1}, "num-draft-tokens is 1"),
        ({"width": 65, "most_nodes": 64}, "at most 64 tokens"),
        ({"depth": 8}, "trained for 7 slots"),
        ({"depth": 0}, "num-steps is 0"),
        ({"fanout": 9}, "8 candidates"),
        ({"fanout": 0}, "eagle-topk is 0"),
        ({"fanout": 1, "width": 16}, "exactly 8 nodes"),
        ({"width": 4, "depth": 4}, "has 5 to"),
        ({"width": 10, "depth": 1}, "2 to 9 nodes"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(LiLiCorrError, match=message):
        resolve(**flags)


def test_the_widths_on_offer():
    assert candidate_widths(resolve().width, in_between=False) == (1, 2, 4, 8, 16)
    assert candidate_widths(32, in_between=True) == (
        1,
        2,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
    )
    assert candidate_widths(resolve(depth=1).width, in_between=True) == (1, 2, 4, 6, 8, 9)
    assert candidate_widths(resolve(fanout=1).width, in_between=False) == (1, 2, 4, 8)


@pytest.mark.parametrize(
    ("width", "ranks", "kept"), [(16, 8, 16), (12, 8, 8), (6, 4, 4), (6, 12, 6)]
)
def test_padding_to_the_ranks_adds_whole_requests(width, ranks, kept):
    shape = resolve(width=width).aligned(ranks)
    assert (shape.width, shape.depth) == (kept, min(7, kept - 1))
