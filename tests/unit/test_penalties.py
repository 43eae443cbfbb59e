"""Each node's penalties and links, against a walk up its parents."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_lilicorr.speculative.sampling.node_penalties import Rates, forbid, penalise_tree
from sglang_lilicorr.tree.growth import Tree, ancestors_of, links_of

VOCAB = 6


def random_tree(width):
    parents = (torch.rand(2, width) * torch.arange(width)).long()
    ancestors = ancestors_of(parents, width)
    return Tree(torch.randint(VOCAB, (2, width)), parents, ancestors.sum(-1) - 1, ancestors)


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_a_node_counts_the_answer_and_its_own_ancestors(seed, width):
    torch.manual_seed(seed)
    tree, logits = random_tree(width), torch.randn(2, width, VOCAB)
    counts = torch.randint(3, (2, 1, VOCAB)).float() * (torch.rand(2, 1, VOCAB) < 0.5)
    rates = Rates(*torch.randn(2, 2, 1, 1), torch.rand(2, 1, 1) + 0.5)
    expected = logits.clone()
    for row, node, token in torch.ones_like(logits).nonzero().tolist():
        frequency, presence, repetition = (rate[row].item() for rate in rates)
        path = tree.tokens[row, tree.ancestors[row, node]].tolist()
        if times := counts[row, 0, token] + path.count(token):
            value = logits[row, node, token] - frequency * times - presence
            expected[row, node, token] = value * repetition if value < 0 else value / repetition
    penalise_tree(logits, counts, rates, tree)
    torch.testing.assert_close(logits, expected)


def test_tokens_are_forbidden_only_where_asked():
    logits = torch.zeros(2, 2, 3)
    forbid(logits, torch.tensor([[2, 2], [0, 1]]), torch.tensor([[True, False], [False, True]]))
    assert logits.isinf().nonzero().tolist() == [[0, 0, 2], [1, 1, 0], [1, 1, 1]]


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_links_list_each_nodes_children(seed, width):
    torch.manual_seed(seed)
    parents = random_tree(width).parents
    for up, first, after in zip(*(x.tolist() for x in (parents, *links_of(parents))), strict=True):
        assert after[0] == -1
        for node in range(width):
            children = [child for child in range(1, width) if up[child] == node]
            assert [first[node], *(after[child] for child in children)] == [*children, -1]
