"""A drafter whose layers all slide keeps its KV in a ring, and drafts as it does without one."""

from dataclasses import replace

import pytest

from harness.models import agent, tiny
from harness.servers import disaggregated
from harness.servers.server import rounds, tokens
from harness.servers.versions import FROM_1_0
from sglang_lilicorr.checkpoint.load import load_drafter

pytestmark = FROM_1_0
RING = {"SGLANG_ENABLE_DFLASH_DRAFT_KV_RING": 1}
FLAGS = "--speculative-num-draft-tokens 8 --speculative-adaptive --chunked-prefill-size 48"
WIDTHS = 8, 8, *[1] * 30, 4, 8, 1, 8, 8, 8


@pytest.fixture(scope="module")
def sliding(models, tmp_path_factory):
    config, tensors = load_drafter(models[1])
    layers = tuple(range(config.num_hidden_layers))
    config = replace(config, sliding_layers=layers, sliding_window=12, is_causal=False)
    return tiny.save_drafter(tmp_path_factory.mktemp("sliding"), config, tensors)


@pytest.fixture(scope="module")
def long_prompt(plain, adding):
    return adding + plain.generate(adding, 70)["output_ids"] + adding


def trees(server, generate):
    with server.scripted(*WIDTHS) as steps:
        answer = generate()
    return answer["output_ids"], [(x["tokens"], x["path"]) for x in steps[: rounds([answer])[0]]]


@pytest.mark.parametrize(
    "flags",
    [
        "--page-size 4",
        pytest.param("--page-size 1 --disable-overlap-schedule", marks=pytest.mark.matrix),
    ],
)
def test_the_same_trees_and_plain_decodings_tokens(
    flags, launch, sliding, plain, long_prompt, tokenizer
):
    def run(server):
        return trees(server, lambda: server.generate(long_prompt, 90, ignore_eos=True))

    with launch(f"{FLAGS} {flags}", drafter=sliding) as server:
        expected = run(server)
        assert "keeps a ring" not in server.log()
    with launch(f"{FLAGS} {flags}", drafter=sliding, **RING) as server:
        assert run(server) == expected
        assert "keeps a ring of 2" in server.log()
        others = [agent.prompt(tokenizer, q) for q in ("Count to 6", "Greet Oslo")]
        with server.scripted(8, 1, 4):  # With a cached prefix, and past the largest graph.
            server.generate(long_prompt[:-20], 1)
            answers = server.generate([long_prompt, *others], 40)
    assert expected[0] == plain.generate(long_prompt, 90, ignore_eos=True)["output_ids"]
    assert any(path != [*range(len(path))] for _, path in expected[1])
    assert answers[0]["meta_info"]["cached_tokens"] > 0
    assert tokens(answers) == tokens(plain.generate([long_prompt, *others], 40))
    assert sum(rounds(answers)) < 0.8 * sum(map(len, tokens(answers)))


@pytest.mark.matrix
def test_a_decode_server_gets_the_ring(launch, sliding, long_prompt):
    with launch(FLAGS, drafter=sliding) as server:
        expected = trees(server, lambda: server.generate(long_prompt, 60, ignore_eos=True))

    def start(flags, probes):
        return launch(f"{FLAGS} {flags}", *probes, drafter=sliding, **RING)

    with disaggregated.pair(start) as (decode, ask):
        assert trees(decode, lambda: ask(long_prompt, 60, ignore_eos=True)) == expected
        assert "keeps a ring" in decode.log()
