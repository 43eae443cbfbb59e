"""Tree growth, masks and acceptance against enumeration."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_lilicorr.tree.accept import accept
from sglang_lilicorr.tree.growth import grow, max_width
from sglang_lilicorr.tree.lattice import Lattice, from_scores
from sglang_lilicorr.tree.layout import TreeMask, lay_out

SEED = 999


@st.composite
def grown(draw):
    """Two requests' lattice and tree. Token 10 * s + j is candidate j of slot s."""
    slots, topk = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 4]))
    fanout = draw(st.integers(1, topk))
    width = draw(st.integers(slots + 1, min(24, max_width(slots, fanout))))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    sharpness = draw(st.sampled_from([1.0, 4.0, 1000.0]))  # At 1000, children tie with parents.
    scores = torch.randn(2, slots, topk, topk, generator=generator) * sharpness
    tokens = (10 * torch.arange(slots)[:, None] + torch.arange(topk)).expand(2, -1, -1)
    lattice = Lattice(tokens, scores.log_softmax(-1))
    return lattice, fanout, grow(torch.full((2,), SEED), lattice, width, fanout)


def lineage(tree, row, node):
    return [*lineage(tree, row, int(tree.parents[row, node])), node] if node else [0]


def score(steps, path):
    return sum(float(steps[s, i, j]) for s, (i, j) in enumerate(itertools.pairwise((0, *path))))


@given(grown())
def test_the_tree_holds_the_best_paths(example):
    lattice, fanout, tree = example
    for row, steps in enumerate(lattice.log_probs):
        level, allowed = [()], []
        for slot in steps:
            level = [
                (*path, j)
                for path in level
                for j in slot[path[-1] if path else 0].topk(fanout).indices.tolist()
            ]
            allowed += level
        width = tree.tokens.shape[1]
        paths = [
            tuple(int(tree.tokens[row, n]) % 10 for n in lineage(tree, row, node)[1:])
            for node in range(1, width)
        ]
        assert len(set(paths)) == width - 1
        best = sorted((score(steps, path) for path in allowed), reverse=True)[: width - 1]
        assert [score(steps, path) for path in paths] == pytest.approx(best, rel=1e-5, abs=1e-5)


def check_structure(tree):
    for row, node in itertools.product(*map(range, tree.tokens.shape)):
        assert tree.parents[row, node] < max(node, 1)
        line = lineage(tree, row, node)
        assert tree.depths[row, node] == len(line) - 1
        assert tree.ancestors[row, node].nonzero().flatten().tolist() == line


@given(grown())
def test_parents_come_first_and_tokens_match_their_depth(example):
    tree = example[2]
    check_structure(tree)
    assert (tree.tokens[:, 0] == SEED).all()
    assert torch.equal(tree.tokens[:, 1:] // 10 + 1, tree.depths[:, 1:])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf, 0.0])
def test_a_padded_rows_garbage_still_gives_a_tree(value):
    lattice = Lattice(torch.arange(28).view(1, 7, 4), torch.full((1, 7, 4, 4), value))
    check_structure(grow(torch.tensor([SEED]), lattice, 16, 4))


def test_a_chain_walks_greedily_where_a_detour_would_score_more():
    probs = torch.tensor([[[0.6, 0.4]] * 2, [[0.55, 0.45], [0.0, 1.0]]])
    lattice = Lattice(torch.tensor([[[1, 2], [3, 4]]]), probs.log()[None])
    assert grow(torch.tensor([SEED]), lattice, 3, 1).tokens.tolist() == [[SEED, 1, 3]]
    assert grow(torch.tensor([SEED]), lattice, 4, 2).tokens.tolist() == [[SEED, 1, 2, 4]]


def test_a_slot_is_discounted_by_its_coverage():
    marginals = torch.tensor([[[0.3, 0.2]]]).log()
    scores = torch.tensor([3.0, 1.0]).log().expand(1, 1, 2, 2)
    lattice = from_scores(torch.zeros(1, 1, 2), marginals, scores)
    assert lattice.log_probs.exp()[0, 0, 0].tolist() == pytest.approx([0.375, 0.125])


@given(grown(), st.integers(0, 10**6), st.integers(1, 24), st.booleans())
def test_acceptance_follows_the_targets_picks(example, seed, width, has_equal_siblings):
    lattice, _, tree = example
    if has_equal_siblings:
        tree = tree._replace(tokens=tree.tokens // 2 * 2)
    depths, generator = tree.depths[:, :width], torch.Generator().manual_seed(seed)
    width, topk = depths.shape[1], lattice.tokens.shape[2]
    target_tokens = 10 * depths + torch.randint(topk + 1, depths.shape, generator=generator)
    slots, starts = 100 + torch.arange(2 * width).view(2, -1), torch.tensor([5, 8])
    path = accept(tree, target_tokens, slots, starts)
    for row in range(2):
        nodes = [0]
        for node in range(1, width):
            is_child = tree.parents[row, node] == nodes[-1]
            if is_child and tree.tokens[row, node] == target_tokens[row, nodes[-1]]:
                nodes.append(node)
        assert path.lengths[row] == len(nodes) == path.ends[row] - starts[row]
        assert path.nodes[row].tolist() == nodes + [0] * (width - len(nodes))
        assert path.tokens[row, : len(nodes)].tolist() == target_tokens[row, nodes].tolist()
        assert (
            path.sources[row].tolist() == slots[row, [*nodes, *range(len(nodes), width)]].tolist()
        )
        assert (path.last[row], path.bonus_tokens[row]) == (
            row * width + nodes[-1],
            target_tokens[row, nodes[-1]],
        )


@given(
    grown(),
    st.lists(st.integers(1, 9), min_size=2, max_size=2),
    st.booleans(),
    st.integers(2, 24),
)
def test_the_packed_mask_is_each_requests_rows(example, lengths, spans_prefix, width):
    tree = example[2]
    width = min(width, tree.tokens.shape[1])
    rows = torch.cat(
        [
            torch.cat([torch.ones(width, length * spans_prefix), block], dim=1).flatten()
            for length, block in zip(lengths, tree.ancestors[:, :width, :width], strict=True)
        ]
    )
    mask = TreeMask(torch.ones(len(rows), dtype=torch.uint8), spans_prefix)
    layout = lay_out(tree, width, torch.tensor(lengths), mask)
    assert torch.equal(mask.buffer, rows.byte())
    assert len(layout.cells) == 2 * width * width
    assert torch.equal(layout.tokens, tree.tokens[:, :width])
    assert torch.equal(layout.positions, tree.depths[:, :width] + torch.tensor(lengths)[:, None])
    mask.erase(layout.cells)
    assert mask.buffer.all() or not spans_prefix
