"""No request ends the server, or changes the answer of a neighbour."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoConfig

from harness.models import agent
from harness.servers.versions import BEFORE_1_0
from harness.soak import chats, fuzz
from harness.soak.traffic import held_slots

pytestmark = pytest.mark.slow

EOS, NEVER = 1, -1e39
BANNED = "regex and logit_bias" if BEFORE_1_0 else "logit_bias values must be finite"
FILTERED = {"temperature": 1, "top_p": 0.9}


def failing(how, after):
    extra = {"custom_logit_processor": fuzz.misbehaving().to_str()}
    return {"extra": extra, "custom_params": {"how": how, "after": after}, **FILTERED}


@pytest.fixture
def beside_a_good_request(ours, plain, adding):
    """Sends a request while another is being decoded. That one must keep its answer."""
    good = {"temperature": 1, "top_p": 0.9, "sampling_seed": 5, "min_new_tokens": 24}
    good["extra"] = {"return_logprob": True}

    def send(ids, length, **options):
        with ThreadPoolExecutor() as pool:
            neighbour = pool.submit(ours.generate, adding, 24, **good)
            response = ours.request(ids, length, **options)
        assert neighbour.result()["output_ids"] == plain.generate(adding, 24, **good)["output_ids"]
        return response

    return send


@pytest.mark.parametrize(
    ("named", "options"),
    [
        (BANNED, {"regex": "a", "logit_bias": {EOS: NEVER}, **FILTERED}),
        (BANNED, {"regex": "abc", "logit_bias": {EOS: NEVER}}),
        ("regex and min_new_tokens", {"regex": "a", "min_new_tokens": 5, **FILTERED}),
        ("ebnf and min_new_tokens", {"ebnf": 'root ::= ""', "min_new_tokens": 5, **FILTERED}),
        ("custom_logit_processor failed: KeyError", failing("raise", 0)),
        ("custom_logit_processor failed: KeyError", failing("raise", 4)),
        ("custom_logit_processor failed: RuntimeError", failing("cut", 2)),
        ("satisfies custom_logit_processor", failing("nan", 0)),
        ("satisfies custom_logit_processor", failing("-inf", 3)),
        ("lookahead", {"stop_regex": "a(?=b)"}),
        ("stop strings", {"stop": ["a" * 6000] * 2}),
        ("top_logprobs_num", {"extra": {"return_logprob": True, "top_logprobs_num": 10**7}}),
        ("return_sampling_mask", {"extra": {"return_sampling_mask": True}, "temperature": 1}),
        ("--enable-return-routed-experts", {"extra": {"return_routed_experts": True}}),
        ("custom_params.speculate", {"custom_params": {"speculate": "no"}}),
    ],
)
def test_a_failure_ends_its_own_request_alone(named, options, beside_a_good_request, adding):
    response = beside_a_good_request(adding, 30, **options)
    assert response.status_code == 400
    assert named in response.text


def test_a_failure_past_the_answers_end_is_none(ours, adding, widths):
    whole = ours.generate(adding, 16)["output_ids"]
    with widths("16"):
        for length in range(10, 16):
            options = failing("raise", length) | {"temperature": 0}
            assert ours.generate(adding, length, **options)["output_ids"] == whole[:length]


@pytest.mark.skipif(not BEFORE_1_0, reason="SGLang 1.0 refuses this pattern")
def test_a_stop_regex_that_would_backtrack_holds_up_nobody(beside_a_good_request, adding):
    response = beside_a_good_request(adding, 12, stop_regex="(|)" * 40 + r"\0")
    assert len(response.json()["output_ids"]) == 12


def test_stop_tokens_outside_the_vocabulary_never_match(beside_a_good_request, adding):
    response = beside_a_good_request(adding, 12, stop_token_ids=[-1, 10**6])
    reason = response.json()["meta_info"]["finish_reason"]
    assert (reason["type"], reason["length"]) == ("length", 12)


@pytest.mark.parametrize(
    ("named", "fields", "params"),
    [
        ("(text) is empty", {"text": "", "input_ids": None}, {}),
        ("text and input_ids", {"text": ["a", "b"], "input_ids": [5, 6]}, {}),
        ("text and input_ids", {"text": ["a", "b"], "input_ids": [[5]]}, {}),
        ("text and input_ids", {"text": "a", "input_ids": [[5], [6]]}, {}),
        ("input_ids", {"input_ids": [5, 385]}, {}),
        ("input_ids", {"input_ids": [[5], [-100]]}, {}),
        ("input_embeds", {"input_ids": None, "input_embeds": [[0.5] * 3]}, {}),
        ("input_embeds", {"input_ids": None, "input_embeds": [[1e38] * 64]}, {}),
        ("logprob_start_len", {"return_logprob": True, "logprob_start_len": -5}, {}),
        ("logprob_start_len", {"return_logprob": True, "logprob_start_len": [0]}, {}),
        ("positional_embed_overrides", {"positional_embed_overrides": {"a": 1}}, {}),
        ("session_params", {"session_params": {"id": ["a"]}}, {}),
        ("top_k", {}, {"top_k": 2**31}),
        ("temperature", {}, {"temperature": 1e39}),
        ("n must be", {}, {"n": 10**9}),
        ("stop_token_ids", {}, {"stop_token_ids": [385], "min_new_tokens": 1}),
        ("repetition_penalty", {}, {"repetition_penalty": 1e-40}),
        ("logit_bias", {}, {"logit_bias": dict.fromkeys(range(385), NEVER)}),
        ("custom_params", {}, {"custom_params": "factor"}),
        ("stop_regex", {}, {"stop_regex": "("}),
    ],
)
def test_what_plain_sglang_dies_of_is_refused_by_name(named, fields, params, ours):
    response = ours.post("/generate", **{"input_ids": [5], "sampling_params": params} | fields)
    assert response.status_code == 400
    assert named in response.text


def test_a_streamed_chat_gets_its_400_before_the_stream(ours):
    body = chats.body_for(chats.CHAT, "Hello", 4, stream=True) | {"top_k": 2**31}
    status, error = chats.ask(ours.url, chats.CHAT, body)
    assert status == 400
    assert "top_k" in error["message"]


@pytest.mark.skipif(not BEFORE_1_0, reason="SGLang 1.0 refuses `replace`")
def test_a_session_whose_turns_are_all_replaced(ours, adding):
    session = {"id": ours.post("/open_session", capacity_of_str_len=1000).json()}
    first = ours.generate(adding, 5, {"session_params": session})
    again = ours.generate(adding, 5, {"session_params": session | {"replace": True}})
    assert again["output_ids"] == first["output_ids"]


def test_a_targets_folder_is_still_a_weight_update(strict, models):
    """It renames the model, which the chats on the other server would notice."""
    update = strict.post("/update_weights_from_disk", model_path=str(models[0])).json()
    assert update["success"] and "drafter" not in update["message"]


def test_fuzzed_requests(ours, models, tokenizer):
    rng = random.Random(0)
    prompts = [agent.prompt(tokenizer, agent.question(rng)) for _ in range(4)]
    fuzzer = fuzz.Fuzzer(rng, prompts, AutoConfig.from_pretrained(models[0]))
    seen, lines = fuzz.soak(ours.url, fuzzer, fuzz.good_answers(ours.url, prompts), 150, clients=8)
    assert seen["good requests equal"] == 50, lines
    assert seen["faults"] == 0, lines
    assert min(seen["HTTP 200"], seen["HTTP 400"]) > 30
    assert held_slots(ours.url) == 0
