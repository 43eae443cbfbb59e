"""The option and scheduler cases, while every step takes a random width or pauses."""

import json

import pytest

from harness.servers.server import logprobs, tokens
from harness.servers.versions import BEFORE_1_0
from harness.soak.traffic import Order, held_slots, send
from sglang_lilicorr.http_client import local_session
from tests.e2e.test_options import EXACT, outcome

pytestmark = pytest.mark.slow

OPTIONS = EXACT | {
    "stop": {"stop": ["call add", "will c"]},
    "stop_regex": {"stop_regex": [r"[a-z] now$"]},
    "logit_bias": {"logit_bias": {"1": -50, "223": -5}},
    "grammar past its end": {"regex": r"<think>3 and then 8\.", "ignore_eos": True},
}
AT_ONCE = {"ebnf": 'root ::= ""', "ignore_eos": True}
if BEFORE_1_0:
    OPTIONS["grammar that ends at once"] = AT_ONCE


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_gives_plain_decodings_tokens_and_logprobs(name, ours, plain, adding):
    options = OPTIONS[name] | {"extra": {"return_logprob": True, **OPTIONS[name].get("extra", {})}}
    mine, right = (one.generate(adding, 40, **options) for one in (ours, plain))
    assert outcome(mine) == outcome(right)
    assert logprobs(mine) == pytest.approx(logprobs(right), abs=2e-3)


def test_a_grammar_that_ends_at_once(ours, plain, adding):
    """On 1.0, SGLang adds a token after that end only without overlap, as `plain` runs."""
    mine, right = tokens(one.generate(adding, 40, **AT_ONCE) for one in (ours, plain))
    assert len(right) == 2 and mine == right[: 2 if BEFORE_1_0 else 1]


@pytest.mark.parametrize("session", [None, "plain", "streaming"])
def test_a_retraction_changes_no_token_and_no_event(session, ours, plain, adding):
    options = {"frequency_penalty": 0.5, "ignore_eos": True}
    params = {"temperature": 0, "max_new_tokens": 120, "stream_interval": 1} | options
    body = {"input_ids": adding, "sampling_params": params, "stream": True}
    if session:
        opening = {"capacity_of_str_len": 1000, "streaming": session == "streaming"}
        body["session_params"] = {"id": ours.post("/open_session", **opening).json()}
    with local_session().post(ours.url + "/generate", json=body, stream=True) as response:
        lines = response.iter_lines(chunk_size=None)
        next(lines)
        assert ours.post("/pause_generation", mode="retract").ok
        assert ours.post("/continue_generation").ok
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    if session:
        ours.post("/close_session", session_id=body["session_params"]["id"])
    assert events[-1]["meta_info"]["num_retractions"] == 1
    right = plain.generate(adding, 120, **options)["output_ids"]
    assert tokens(events) == [right[:length] for length in range(2, 121)]
    assert held_slots(ours.url) == 0


def test_a_full_pool_and_chunked_prompts(ours, plain, adding):
    prompts = [[200 + place] * 150 + adding for place in range(10)]
    params = {"temperature": 0, "max_new_tokens": 30, "presence_penalty": 0.5}
    mine, right = (
        one.post("/generate", input_ids=prompts, sampling_params=params).json()
        for one in (ours, plain)
    )
    assert tokens(mine) == tokens(right)
    assert held_slots(ours.url) == 0


@pytest.mark.parametrize("leave", ["abort", "disconnect"])
def test_a_client_that_leaves_frees_its_slots(leave, ours, plain, adding):
    params = {"temperature": 0, "max_new_tokens": 900, "ignore_eos": True, "stream_interval": 1}
    order = Order({"input_ids": adding, "sampling_params": params}, stream=True, leave=leave)
    (answer,) = send(ours.url, order).answers
    assert len(got := answer["output_ids"]) < 900
    assert got == plain.generate(adding, len(got), ignore_eos=True)["output_ids"]
    assert held_slots(ours.url) == 0
