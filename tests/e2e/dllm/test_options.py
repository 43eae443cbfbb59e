"""Each request option is honoured or refused, and a server under pressure stays right."""

import json
import time
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from harness.oracles.diffusion import MASK, ask, forwards, retracted_once, together
from harness.servers.server import logprobs, tokens
from sglang_lilicorr.http_client import local_session
from sglang_lilicorr.training.small_diffusion.tasks import TOKENS


@pytest.fixture
def server(dllm):
    return dllm("eager, synchronous")


def test_a_seed_gives_one_answer_in_any_batch_and_no_seed_gives_many(dllm, prompts):
    def sample(server, seed):
        # Hot enough that the filters keep many tokens, however sure the model is.
        options = {"temperature": 20, "top_k": 8, "top_p": 0.9, "min_p": 0.05}
        return ask(server, prompts[0][:10], 8, sampling_seed=seed, **options)["output_ids"]

    alone = sample(dllm("eager, synchronous"), 7)
    answers = together(sample, [(dllm("replayed"), seed) for seed in (7, 8, None, None, 7)])
    assert answers[0] == answers[4] == alone
    assert len(set(map(tuple, answers))) == 4


@pytest.mark.parametrize("is_seeded", [True, False])
def test_draws_follow_the_filtered_distribution(is_seeded, server, prompts, reference):
    """With one mask in the block, no rule can favour a draw."""
    prompt, count = prompts[0][:7], 240
    logits = reference.logits([*prompt, MASK])[3].index_fill(0, torch.tensor(MASK), -torch.inf)
    best = (logits / 3).softmax(0).topk(6)
    each = [
        {"temperature": 3, "top_k": 6, "max_new_tokens": 1, "sampling_seed": seed}
        for seed in (range(count) if is_seeded else [None] * count)
    ]
    answers = server.post("/generate", input_ids=[prompt] * count, sampling_params=each).json()
    counts = Counter(ids[0] for ids in tokens(answers))
    assert set(counts) == set(best.indices.tolist())
    expected = best.values.double() / best.values.double().sum() * count
    assert chisquare([counts[token] for token in best.indices.tolist()], expected).pvalue > (
        0.01 if is_seeded else 1e-5
    )


@pytest.mark.parametrize("narrow", [{"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filters_give_the_greedy_answer(narrow, server, prompts):
    answer = ask(server, prompts[0], 8, temperature=8, **narrow)
    assert answer["output_ids"] == ask(server, prompts[0], 8)["output_ids"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bias_counts_but_never_brings_the_mask(temperature, server, prompts):
    answer = ask(server, prompts[0], 6, temperature=temperature, logit_bias={MASK: 500, 9: 100})
    assert answer["output_ids"] == [9] * 6


def test_top_logprobs_and_those_of_named_tokens(server, prompts, reference):
    extra = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [20, 5]}
    info = ask(server, prompts[0], 6, extra)["meta_info"]
    tops, named = info["output_top_logprobs"], info["output_token_ids_logprobs"]
    for one, top, some in zip(reference.decode(prompts[0], 6), tops, named, strict=True):
        ids = [*one.log_probs.topk(3).indices.tolist(), 20, 5]
        assert [entry[1] for entry in top + some] == ids
        right = one.log_probs[ids].tolist()
        assert [entry[0] for entry in top + some] == pytest.approx(right, abs=1e-3)


def test_a_draws_logprob_is_at_its_temperature(server, prompts, reference):
    answer = ask(server, prompts[0][:7], 1, {"return_logprob": True}, temperature=2)
    right = (reference.logits([*prompts[0][:7], MASK])[3] / 2).log_softmax(0)
    assert logprobs(answer) == pytest.approx(right[answer["output_ids"]].tolist(), abs=1e-3)


def test_several_answers_with_logprobs(server, prompts):
    extra = {"return_logprob": True}
    answers = server.generate(
        prompts[0][:7], 6, extra, n=3, temperature=5, top_k=8, sampling_seed=1
    )
    assert len({tuple(logprobs(answer)) for answer in answers}) == 3


def test_the_earliest_stop_in_a_block_wins(server, prompts):
    whole = ask(server, prompts[0], 4)["output_ids"]
    assert whole[0] != whole[3]
    answer = server.generate(prompts[0], 12, stop=[TOKENS[whole[3]]], stop_token_ids=whole[:1])
    assert answer["output_ids"] == whole[:1]
    assert server.generate(prompts[0], 0)["output_ids"] == []


def test_chat_streams_its_answer_with_logprobs(server, prompts):
    text = "".join(TOKENS[token] for token in prompts[0])
    chat = {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0}
    rule = {"dllm_algorithm": "top_k", "count": 4}
    response = server.post(
        "/v1/chat/completions",
        **chat,
        max_tokens=10,
        logprobs=True,
        stream=True,
        custom_params=rule,
    )
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    choices = [choice for line in lines for choice in json.loads(line)["choices"]]
    expected = server.generate(prompts[0], 10, custom_params=rule)["text"]
    assert len(expected) == 10
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == expected
    listed = [entry for c in choices if c.get("logprobs") for entry in c["logprobs"]["content"]]
    assert "".join(entry["token"] for entry in listed) == expected


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_custom_params_reach_the_rule_from_routes_that_drop_them(route, server):
    messages = [{"role": "user", "content": "sort:ba="}]
    body = {"model": server.state()["served_model_name"], "temperature": 0}
    if route == "/v1/responses":
        body |= {"input": messages, "max_output_tokens": 8}
    else:
        body |= {"messages": messages, "max_tokens": 8}
    assert server.post(route, **body, custom_params={"dllm_algorithm": "top_k"}).ok
    refusal = server.post(route, **body, custom_params={"dllm_algorithm": "no_such_rule"})
    assert refusal.status_code == 400 and "no_such_rule" in refusal.text


def test_a_routers_hint_is_not_taken_for_a_rules_option(server, prompts):
    hinted = ask(server, prompts[0][:10], 8, rule={"supernode_peer": "worker-1"})
    assert hinted["output_ids"] == ask(server, prompts[0][:10], 8)["output_ids"]


@pytest.mark.parametrize(
    ("extra", "sampling", "named"),
    [
        ({}, {"regex": "[a-"}, "regex"),
        ({}, {"frequency_penalty": 1}, "frequency_penalty"),
        ({}, {"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"return_logprob": True, "logprob_start_len": 0}, {}, "logprob_start_len"),
        ({"return_logprob": True, "token_ids_logprob": [10**7]}, {}, "token_ids_logprob"),
        ({"return_logprob": True, "top_logprobs_num": 10**7}, {}, "top_logprobs_num"),
        ({"session_params": {"id": "unknown"}}, {}, "session"),
        ({}, {"custom_params": {"dllm_algorithm": "LowConfidence"}}, "hierarchical"),
        ({}, {"custom_params": {"dllm_algorithm": ["top_k"]}}, "hierarchical"),
        ({}, {"custom_params": {"treshold": 0.5}}, "threshold"),
        ({}, {"custom_params": {"threshold": 2}}, "from 0 to 1"),
        ({}, {"custom_params": {"block_size": 8}}, "block_size"),
        ({}, {"custom_params": {"return_dllm_steps": "yes"}}, "true or false"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(extra, sampling, named, server, prompts):
    response = server.request(prompts[0], 4, extra, **sampling)
    assert response.status_code == 400
    assert named in response.text
    assert len(ask(server, prompts[0], 4)["output_ids"]) == 4


def test_a_step_waits_for_the_device_once(dllm, prompts):
    server = dllm("replayed")
    rich = {"temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "logit_bias": {7: 1}}
    extra = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3]}

    def send(rule, options):
        ask(server, prompts[0][:6], 8, extra, {"dllm_algorithm": rule}, **options)

    with server.recording("dllm_syncs") as seen:
        cases = [("credit", rich), ("joint_threshold", {}), ("frechet", rich)]
        together(send, cases)
        # Together their guesses can overflow the graph, and in so few draws none may be reached.
        together(send, [*cases, ("top_k", {})] * 3, 1)
    assert len(seen) > 4
    assert [one["syncs"] for one in seen] == [["tolist"] * one["steps"] for one in seen]
    assert any(one["replayed"] and one["steps"] > 1 for one in seen)
    assert sum(one["replayed"] for one in seen) > len(seen) / 2


def test_an_abort_frees_the_request(dllm, prompts):
    server = dllm("replayed")
    body = {"input_ids": prompts[0], "rid": "long", "stream": True}
    body["sampling_params"] = {"max_new_tokens": 1500, "ignore_eos": True}
    with local_session().post(server.url + "/generate", json=body, stream=True) as response:
        lines = response.iter_lines()
        next(lines)
        server.post("/abort_request", rid="long")
        assert b'"abort"' in b"".join(lines)
    server.flush()  # SGLang checks for leaked slots whenever it is idle.
    before = forwards(server)
    time.sleep(0.3)
    assert forwards(server) == before


def test_a_pause_that_retracts_changes_no_answer(dllm, prompts):
    server, sampling = dllm("replayed"), {"max_new_tokens": 80, "ignore_eos": True, "top_k": 1}
    last = retracted_once(server, prompts[0], sampling)
    assert last["output_ids"] == ask(server, prompts[0], 80)["output_ids"]


def test_a_full_cache_retracts_requests_and_changes_no_answer(dllm, serve_dllm, prompts):
    def sample(server):
        each = [
            {"max_new_tokens": 40, "ignore_eos": True, "top_k": 3, "sampling_seed": seed}
            | {"custom_params": {"dllm_algorithm": "credit", "threshold": 0.5}}
            for seed in range(4)
        ]
        return tokens(server.post("/generate", input_ids=prompts[:4], sampling_params=each).json())

    flags = "low_confidence --disable-decode-cuda-graph --max-total-tokens 84 --context-length 70"
    with serve_dllm(flags, ["no_reserve"]) as cramped:
        assert sample(cramped) == sample(dllm("eager, synchronous"))
        assert "The KV cache is full" in cramped.log()
        # The last block ends past the context. Plain decoding takes a prompt of 63 tokens at most.
        for prompt in (prompts[0], (prompts[0] * 4)[:63]):
            room = 70 - len(prompt)
            whole = ask(dllm("eager, synchronous"), prompt, room)["output_ids"]
            assert ask(cramped, prompt, room)["output_ids"] == whole
            assert ask(cramped, prompt, None)["output_ids"] == whole
        cramped.flush()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("block_size", "flags"),
    [
        (4, "--max-total-tokens 70 --cuda-graph-bs-decode 4"),
        (4, "--max-total-tokens 70 --disable-radix-cache --disable-decode-cuda-graph"),
        (32, "--max-total-tokens 70 --disable-decode-cuda-graph"),
        (1024, "--context-length 70 --disable-decode-cuda-graph"),
    ],
)
def test_an_answer_fills_the_pool_or_the_context(block_size, flags, serve_dllm, prompts, reference):
    room = 70
    options = {"block_size": block_size, "threshold": 0}
    with serve_dllm(f"low_confidence {flags}", **options) as server:
        for length in (17, room - 7):
            prompt = (prompts[0] * 4)[:length]
            right = reference.decode(prompt, room - length, size=block_size, threshold=0)
            answer = ask(server, prompt, room - length)
            assert answer["output_ids"] == [one.token for one in right]
        server.flush()
