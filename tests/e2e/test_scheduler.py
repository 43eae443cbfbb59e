"""A request's life in the scheduler changes no answer and leaks no slot."""

import json

import pytest

from harness.servers.server import rounds, tokens
from harness.soak.orders import GRAMMARS
from harness.soak.traffic import Order, held_slots, send, send_all
from sglang_lilicorr.http_client import local_session


def batch(server, prompts, each):
    return server.post("/generate", input_ids=prompts, sampling_params=each).json()


def test_retraction_keeps_penalties_seeds_and_grammars(server, cases):
    options = [
        {"frequency_penalty": 1.5},
        {"presence_penalty": 2.0, "min_new_tokens": 64},
        {"temperature": 0.8, "sampling_seed": 3, "repetition_penalty": 1.3},
        {"regex": "([A-Za-z]+ ){70}"},
    ]
    # With `ignore_eos`, SGLang would know that these do not fit, and never admit them all.
    options = [one | {"logit_bias": {2: -100}} for one in options]
    each = [{"temperature": 0, "max_new_tokens": 64} | one for one in options]
    prompts = [case.prompt for case in cases[:4]]
    cramped = server("cramped")
    cramped.flush()
    answers = batch(cramped, prompts, each)
    assert sum(answer["meta_info"]["num_retractions"] for answer in answers) > 0
    plain = batch(server("plain"), prompts, each)
    # Among neighbours, plain decoding draws other tokens from the seed.
    plain[2] = server("plain").generate(prompts[2], 64, **options[2])
    assert tokens(answers) == tokens(plain)
    assert held_slots(cramped.url) == 0


def test_a_full_pool_does_not_retract_at_every_step(server, cases):
    each = [{"temperature": 0, "max_new_tokens": 12}] * 10
    answers = batch(server("cramped"), [case.prompt for case in cases[:5] * 2], each)
    assert tokens(answers) == [case.answer[:12] for case in cases[:5] * 2]
    assert sum(answer["meta_info"]["num_retractions"] for answer in answers) < 3


@pytest.mark.parametrize(("prompt_length", "asked", "least"), [(376, 12, 12), (393, 50, 5)])
def test_a_request_that_fills_the_pool_is_no_shorter_than_plain(
    prompt_length, asked, least, server, cases
):
    """In a pool of 400, plain decoding takes a prompt of 393 tokens at most."""
    prompt = (cases[0].prompt * 8)[:prompt_length]
    answer = server("cramped").generate(prompt, asked, ignore_eos=True)
    assert answer["meta_info"]["finish_reason"]["type"] == "length"
    assert (length := len(answer["output_ids"])) >= least
    assert tokens([answer]) == tokens([server("plain").generate(prompt, length, ignore_eos=True)])


def test_a_prompt_that_leaves_no_slots_for_a_tree_is_refused_as_in_plain(server, cases):
    response = server("cramped").request((cases[0].prompt * 8)[:395], 2)
    assert response.status_code == 400
    assert "maximum allowed length" in response.text


def test_a_pause_that_retracts_keeps_the_penalties(server, cases):
    ours, options = server("tree replayed"), {"frequency_penalty": 2.0, "ignore_eos": True}
    sampling = {"temperature": 0, "max_new_tokens": 30} | options
    body = {"input_ids": cases[0].prompt, "sampling_params": sampling, "stream": True}
    with local_session().post(ours.url + "/generate", json=body, stream=True) as response:
        lines = response.iter_lines(chunk_size=None)
        next(lines)
        assert ours.post("/pause_generation", mode="retract").ok
        assert ours.post("/continue_generation").ok
        last = json.loads([line for line in lines if line.startswith(b"data: {")][-1][6:])
    assert last["meta_info"]["num_retractions"] == 1
    assert tokens([last]) == tokens([server("plain").generate(cases[0].prompt, 30, **options)])


@pytest.mark.parametrize("leave", ["abort", "disconnect"])
@pytest.mark.parametrize("name", ["tree replayed", "cramped"])
def test_a_client_that_leaves_frees_its_slots(name, leave, server, cases):
    sampling = {"temperature": 0, "max_new_tokens": 150, "ignore_eos": True} | GRAMMARS[3]
    body = {"input_ids": cases[4].prompt, "sampling_params": sampling}
    body["sampling_params"] |= {"logit_bias": {30: -100}}  # Without a full stop it cannot end.
    (answer,) = send(server(name).url, Order(body, stream=True, leave=leave)).answers
    assert len(answer["output_ids"]) < 100
    assert held_slots(server(name).url) == 0
    server(name).flush()
    assert server(name).generate(cases[5].prompt, 2)["output_ids"] == cases[5].answer


def test_chunked_prefill_takes_the_rounds_of_a_whole_one(alone, cases):
    assert len(cases[6].prompt) > 64  # The chunk of the replayed servers.
    assert rounds(alone("tree replayed"))[6] == rounds(alone("tree eager"))[6]


def test_no_answer_has_another_requests_marker(server, tokenizer):
    markers = [f"{word}{n}" for n, word in enumerate(["zq", "kv", "xj", "wv"] * 2, start=71)]
    prompts = [tokenizer.encode(f"The code is {marker}. " * 3 + "The code") for marker in markers]
    orders = [
        Order(
            {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}, n / 7
        )
        for n, ids in enumerate(prompts)
    ]
    for marker, order in zip(
        markers, send_all(server("tree replayed").url, orders, 8), strict=True
    ):
        assert [one for one in markers if one in order.answers[0]["text"]] == [marker]
