"""Greedy output is transformers' own, and drafts depend on the request alone."""

import pytest

from harness.servers.server import rounds, tokens

OURS = ["tree replayed", "tree eager", "chain replayed", "chain eager"]


def tiered(name):
    return pytest.param(name, marks=pytest.mark.matrix if name == "chain eager" else ())


def on(names):
    """pytest runs each server's tests together, if its place in `names` is always the same."""
    return pytest.mark.parametrize("name", [*map(tiered, names)], scope="module")


@on([*OURS, "stock", "plain"])
def test_alone_equals_transformers(name, alone, cases):
    assert tokens(alone(name)) == [case.answer for case in cases]


@on([*OURS, "stock", "plain"])
def test_a_churning_batch_changes_neither_tokens_nor_rounds(name, server, alone, cases):
    expected = alone(name)
    server(name).flush()
    answers = server(name).churn(cases, concurrency=5)
    assert tokens(answers) == [case.answer for case in cases]
    if name in OURS:
        assert rounds(answers) == rounds(expected)


@pytest.mark.parametrize("chain", [*map(tiered, OURS[2:])])
def test_the_chain_takes_the_rounds_of_stock(chain, alone):
    assert rounds(alone(chain)) == rounds(alone("stock"))


def test_the_tree_beats_the_chain_which_beats_plain_decoding(alone, cases):
    plain = sum(len(case.answer) - 1 for case in cases)
    chain, tree = (sum(rounds(alone(name))) for name in ("chain replayed", "tree replayed"))
    assert 1.15 * tree < chain < plain / 1.4


def test_replayed_trees_are_the_eager_ones(alone):
    assert rounds(alone("tree replayed")) == rounds(alone("tree eager"))


@on(OURS)
def test_forwards_run_where_the_flags_say(name, server, cases):
    def counts():
        server(name).flush()
        return server(name).state()["lilicorr"]

    before = counts()
    server(name).generate(cases[0].prompt, 6)
    after = counts()
    used, unused = ("replayed", "eager") if "replayed" in name else ("eager", "replayed")
    for forwards in ("draft_forwards", "verify_forwards"):
        assert after[forwards][used] > before[forwards][used]
        assert after[forwards][unused] == before[forwards][unused]


@on(OURS[:2])
def test_the_prefix_cache_holds_the_accepted_path(name, server, cases):
    prompt, answer = cases[0]
    server(name).flush()
    cold = server(name).generate(prompt + answer[:24], 16)
    server(name).flush()
    server(name).generate(prompt, 24)
    warm = server(name).generate(prompt + answer[:24], 16)
    assert warm["meta_info"]["cached_tokens"] > len(prompt)
    assert warm["output_ids"] == answer[24:]
    assert rounds([warm]) == rounds([cold])


@on(OURS[:2])
def test_lookup_copies_from_the_prompt_deeper_than_the_block(name, server, tokenizer):
    line = "Quartz jackdaws vex my sphinx, while 73 blowzy night frumps dwell in Oz.\n"
    prompt = tokenizer.encode(line * 2 + "Quartz jackdaws")
    with server(name).recording("steps") as steps:
        answer = server(name).generate(prompt, 18)
    assert answer["output_ids"] == server("plain").generate(prompt, 18)["output_ids"]
    assert len(steps[0]["path"]) > 10
