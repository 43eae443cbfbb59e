"""Greedy output against stock's in the real server, and against transformers."""

import pytest
import torch

from harness.models import tiny
from harness.oracles.diffusion import MASK, ask, forwards, hits, steps, together
from harness.servers.server import logprobs, tokens

OURS = ["replayed", "eager, synchronous", "unfused"]
LOGPROBS = {"return_logprob": True}


def plain(server, **options):
    return lambda prompt, length: server.generate(prompt, length, ignore_eos=True, **options)


def assert_equal_alone_cached_and_batched(generate, server, cases, expected):
    server.flush()
    assert tokens(together(generate, cases, 1)) == expected
    cached = together(generate, cases)
    assert tokens(cached) == expected
    found = [answer["meta_info"]["cached_tokens"] for answer in cached]
    assert found == [len(prompt) // 4 * 4 for prompt, _ in cases]
    server.flush()
    assert tokens(together(generate, cases)) == expected


def assert_matches(answer, expected):
    assert answer["output_ids"] == [one.token for one in expected]
    assert steps(answer) == [one.step for one in expected]
    right = [float(one.log_probs[one.token]) for one in expected]
    assert logprobs(answer) == pytest.approx(right, abs=1e-3)


def test_sglangs_triton_attention_reads_rows_of_its_own_forward(
    serve_dllm, interpreter_zygote, prompts, reference
):
    flags = "low_confidence --attention-backend triton --cuda-graph-bs-decode 2 4"
    with serve_dllm(flags, ["triton_in_graphs"], parent=interpreter_zygote, threshold=0) as server:
        answer = ask(server, prompts[0][:9], 7, LOGPROBS)
        assert forwards(server) == {"replayed": 2, "eager": 0}
    assert_matches(answer, reference.decode(prompts[0][:9], 7, threshold=0))


def test_the_yaml_sets_the_block_the_mask_and_the_options(serve_dllm, prompts, reference):
    flags = "factor --disable-decode-cuda-graph --disable-radix-cache"
    with serve_dllm(flags, block_size=8, mask_id=1, factor=3) as server:
        answer = ask(server, prompts[0][:13], 12, LOGPROBS)
    assert_matches(answer, reference.decode(prompts[0][:13], 12, "factor", 8, 1, factor=3))


def test_llada2_with_its_experts_and_blocks_of_32_equals_stocks(serve_dllm, tmp_path):
    tiny.save_llada2(tmp_path)
    cases, answers = [(list(range(3, 73)), 30), (list(range(40, 72)), 5)], []
    for rule in (
        "LowConfidence --disable-decode-cuda-graph",
        "low_confidence --cuda-graph-bs-decode 1 2",
    ):
        with serve_dllm(f"{rule} --skip-tokenizer-init", model=tmp_path, threshold=0.6) as server:
            answers.append(tokens(together(plain(server), cases)))
    assert answers[0] == answers[1]
    assert len(set(answers[0][0])) > 5


@pytest.fixture(scope="module")
def stocks(dllm, boundary_cases):
    return tokens(together(plain(dllm("stock")), boundary_cases, 1))


@pytest.mark.parametrize("name", OURS)
def test_low_confidence_equals_stocks(name, dllm, boundary_cases, stocks):
    assert_equal_alone_cached_and_batched(plain(dllm(name)), dllm(name), boundary_cases, stocks)


@pytest.mark.parametrize(
    ("name", "options"), [(OURS[0], {}), (OURS[1], {"max_post_edit_steps": 1, "penalty_lambda": 3})]
)
def test_joint_threshold_equals_stocks(name, options, dllm, serve_dllm, boundary_cases, stocks):
    flags = "JointThreshold --disable-decode-cuda-graph --max-running-requests 6"
    with serve_dllm(flags, **options) as stock:
        expected = tokens(together(plain(stock), boundary_cases))
    assert expected != stocks
    generate = plain(dllm(name), custom_params={"dllm_algorithm": "joint_threshold", **options})
    assert_equal_alone_cached_and_batched(generate, dllm(name), boundary_cases, expected)


@pytest.mark.parametrize("name", OURS)
def test_tokens_steps_and_logprobs_are_transformers(name, dllm, prompts, reference):
    """A logprob shows stale KV that a token may hide."""
    seen = set()
    for prompt in (prompts[0], prompts[1][:14], [*prompts[2][:5], MASK, *prompts[2][6:], MASK]):
        answer = ask(dllm(name), prompt, 14, LOGPROBS)
        assert_matches(answer, reference.decode(prompt, 14))
        seen.update(steps(answer))
    assert seen == {1, 2, 3, 4}


@pytest.mark.parametrize("length", [4, 6, 8])
@pytest.mark.parametrize("name", OURS[:2])
def test_only_final_kv_reaches_the_prefix_cache(length, name, dllm, prompts, reference):
    dllm(name).flush()
    longer = prompts[0] + ask(dllm(name), prompts[0], length)["output_ids"]
    answer = ask(dllm(name), longer, 6, LOGPROBS)
    assert answer["meta_info"]["cached_tokens"] == 16 + (length - 1) // 4 * 4
    assert_matches(answer, reference.decode(longer, 6))


def test_rules_mix_in_one_batch(dllm, prompts, reference):
    rules = [
        ("low_confidence", {"threshold": 0.4}),
        ("top_k", {"count": 2, "rank_by": "margin"}),
        ("factor", {"factor": 2.0}),
        ("frechet", {}),
        ("entropy_bounded", {"gamma": 1.0}),
        ("hierarchical", {}),
        ("credit", {"threshold": 0.7}),
        ("joint_threshold", {}),
    ]
    each = [
        {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        | {"custom_params": {"dllm_algorithm": name, "return_dllm_steps": True, **options}}
        for name, options in rules
    ]
    response = dllm("replayed").post(
        "/generate", input_ids=prompts, sampling_params=each, **LOGPROBS
    )
    for answer, prompt, (name, options) in zip(response.json(), prompts, rules, strict=True):
        assert_matches(answer, reference.decode(prompt, 12, name, **options))


def test_a_step_costs_a_forward_unless_guessed_and_stocks_block_costs_one_more(dllm, prompts):
    ours, stock = dllm("replayed"), dllm("stock")
    ours.flush()
    before, guessed = forwards(ours), hits(ours)
    taken = torch.tensor(steps(ask(ours, prompts[0], 12))).view(3, 4).amax(1).sum()
    spent = taken - (hits(ours) - guessed)
    assert forwards(ours) == {"replayed": before["replayed"] + spent, "eager": before["eager"]}
    with stock.recording("forwards") as seen:
        plain(stock)(prompts[0], 12)
    assert len(seen) == 4 + taken + 3  # The prompt's blocks, the steps, and one more a block.


def test_a_long_prompt_takes_few_forwards(dllm, prompts):
    ours, stock = dllm("replayed"), dllm("stock")
    prompt = [token for one in prompts for token in one] * 4
    ours.flush()
    before = sum(forwards(ours).values()) + hits(ours)
    answer = ask(ours, prompt, 4)
    assert len(prompt) == 512
    assert sum(forwards(ours).values()) + hits(ours) - before - max(steps(answer)) == 1
    with stock.recording("forwards") as seen:
        assert plain(stock)(prompt, 4)["output_ids"] == answer["output_ids"]
    assert len(seen) - max(steps(answer)) - 1 == 128
