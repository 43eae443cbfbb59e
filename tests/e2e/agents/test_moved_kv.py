"""KV that has been in host memory or on another server gives the trees of a cold, single run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.models import agent
from harness.servers import disaggregated
from harness.servers.server import tokens
from harness.soak.orders import reads_the_answer

OWN = "harness.probes.features:"


@pytest.fixture(scope="module")
def cached(launch):
    with launch(
        f"--enable-hierarchical-cache {disaggregated.DIRECT} --max-total-tokens 512 "
        "--hicache-ratio 8",
        OWN + "host_memory",
    ) as server:
        (server.folder / "script.json").write_text("[16]")
        yield server


def trees(server, ask):
    """Without `recording`, which would empty the cache. The step after the last is left out."""
    (path := server.folder / "steps.jsonl").write_text("")
    answer = ask()
    return (
        answer["output_ids"],
        path.read_text().splitlines()[: answer["meta_info"]["spec_verify_ct"]],
        answer,
    )


def test_a_prefix_from_host_memory(cached, plain, adding, tokenizer):
    said = plain.generate(adding, 70)["output_ids"]
    second = adding + said + agent.prompt(tokenizer, "Add twice 3")
    cached.flush()
    *cold, _ = trees(cached, lambda: cached.generate(second, 40))
    cached.flush()

    cached.generate(adding, 70, custom_params={"speculate": False})  # Its steps put off no KV.
    for filler in range(4):
        cached.generate([200 + filler] * 300, 1)
    *warm, answer = trees(cached, lambda: cached.generate(second, 40))
    assert answer["meta_info"]["cached_tokens_details"]["host"] >= len(adding) + len(said) - 1
    assert warm == cold
    assert cold[0] == plain.generate(second, 40)["output_ids"]


@pytest.fixture(scope="module")
def pair(launch):
    common = "--chunked-prefill-size 32 --enable-custom-logit-processor"
    with disaggregated.pair(lambda flags, probes: launch(f"{common} {flags}", *probes)) as both:
        yield both


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.2, "sampling_seed": 3}], ids=["greedy", "seeded"]
)
def test_a_decode_server_drafts_as_a_single_one_from_its_first_step(
    options, pair, cached, plain, adding
):
    (decode, ask), prompt = pair, adding + plain.generate(adding, 70)["output_ids"] + adding
    (decode.folder / "script.json").write_text("[16]")
    cached.flush(), decode.flush()
    single = trees(cached, lambda: cached.generate(prompt, 40, **options))[:2]
    assert trees(decode, lambda: ask(prompt, 40, **options))[:2] == single
    assert single[0] == plain.generate(prompt, 40, **options)["output_ids"]


def test_requests_that_join_a_decode_server_are_exact(pair, plain, tokenizer):
    decode, ask = pair
    (decode.folder / "script.json").write_text("[16, 1, 4, 1, 1]")
    processor = {"custom_logit_processor": reads_the_answer().to_str()}
    cases = [
        ("Add twice 3", {"frequency_penalty": 1.5}),
        ("Greet Lima", {"temperature": 2, "top_k": 5, "sampling_seed": 1}),
        ("Count to 4", {"regex": "<think>[a-z]{9}"}),
        ("Count to 6", {"extra": processor, "custom_params": {"back": 2}}),
        ("Greet Oslo", {}),
    ]

    def answers(generate):
        with ThreadPoolExecutor(3) as pool:
            started = [pool.submit(generate, agent.prompt(tokenizer, q), 40, **x) for q, x in cases]
        return tokens(one.result() for one in started)

    right = [plain.generate(agent.prompt(tokenizer, q), 40, **x) for q, x in cases]
    assert answers(ask) == tokens(right)
