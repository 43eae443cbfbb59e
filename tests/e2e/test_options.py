"""A request option gives what plain decoding gives, or is refused by name."""

import json
import re

import pytest

from harness.servers.processors import Counting
from harness.servers.server import logprobs, tokens
from harness.soak.orders import GRAMMARS, reads_the_answer
from harness.soak.traffic import Order, send

TAGGED = {
    "type": "structural_tag",
    "format": {"type": "const_string", "value": "Mia has 4 boxes, and that is all."},
}


def outcome(answer):
    return answer["text"], answer["output_ids"], answer["meta_info"]["finish_reason"]


def longest_run(server, case):
    """The most tokens that one step added to this case's answer."""
    with server.recording("steps") as steps:
        server.generate(case.prompt, len(case.answer))
    start, runs = 1, []
    for step in steps:
        runs.append(case.answer[start : start + len(step["path"])])
        start += len(step["path"])
    return max(runs, key=len)


def test_the_earliest_stop_inside_a_run_wins(server, cases, tokenizer):
    ours, case = server("tree replayed"), cases[3]
    run = longest_run(ours, case)
    assert len(run) >= 4
    early, late = tokenizer.decode(run[:2]), tokenizer.decode(run[1:])
    for stops in (
        {"stop": [late, early]},
        {"stop": [late], "stop_token_ids": [run[1]]},
        {"stop": [late], "stop_regex": [r"\d+ \w"]},
    ):
        answer = ours.generate(case.prompt, 36, **stops)
        assert answer["meta_info"]["finish_reason"]["type"] == "stop"
        assert outcome(answer) == outcome(server("plain").generate(case.prompt, 36, **stops))


@pytest.mark.parametrize("name", ["tree replayed", "tree eager"])
def test_logit_bias_and_top_logprobs(name, server, cases):
    prompt, unbiased = cases[0]
    options = {
        "extra": {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [28]},
        "logit_bias": {str(unbiased[4]): -20.0},
    }
    ours, plain = (server(one).generate(prompt, 16, **options) for one in (name, "plain"))
    assert unbiased[4] not in ours["output_ids"]
    assert outcome(ours) == outcome(plain)
    assert logprobs(ours) == pytest.approx(logprobs(plain), abs=1e-3)
    for key in ("output_top_logprobs", "output_token_ids_logprobs"):
        mine, theirs = (
            [x for position in answer["meta_info"][key] for entry in position for x in entry[:2]]
            for answer in (ours, plain)
        )
        assert mine == pytest.approx(theirs, abs=1e-3)


THE = 260  # " the"
EXACT = {
    "frequency": {"frequency_penalty": 1.5},
    "presence": {"presence_penalty": 1.5},
    "repetition": {"repetition_penalty": 1.6},
    "min_new_tokens": {"min_new_tokens": 30, "stop_token_ids": [THE]},
    "seed": {"temperature": 0.7, "sampling_seed": 1},
    "filtered seed": {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "sampling_seed": -(2**63)},
    "json_schema": GRAMMARS[0],
    "regex": GRAMMARS[1],
    "ebnf": GRAMMARS[3],
    "structural_tag": {"structural_tag": json.dumps(TAGGED)},
    "processor": {
        "extra": {"custom_logit_processor": reads_the_answer().to_str()},
        "custom_params": {"back": 20},
    },
}


@pytest.mark.parametrize("name", EXACT)
def test_an_option_gives_plain_decodings_tokens_and_logprobs(name, server, cases):
    (prompt, unchanged), options = cases[0], EXACT[name]
    options = options | {"extra": {"return_logprob": True, **options.get("extra", {})}}
    ours, plain = (
        server(one).generate(prompt, 40, **options) for one in ("tree replayed", "plain")
    )
    assert outcome(ours) == outcome(plain)
    assert logprobs(ours) == pytest.approx(logprobs(plain), abs=1e-3)
    assert ours["output_ids"] != unchanged[: len(ours["output_ids"])]
    assert ours["meta_info"]["spec_verify_ct"] < len(ours["output_ids"]) - 1


def test_a_seed_gives_one_text_among_any_neighbours(server, cases):
    ours, prompt = server("tree replayed"), cases[2].prompt
    seeded = [{"sampling_seed": 9}, {"sampling_seed": 9, "min_p": 0.02}]
    each = [one | {"max_new_tokens": 10} for one in [*seeded, {"top_p": 0.5}, {"top_k": 1}]]
    together = ours.post("/generate", input_ids=[prompt] * 4, sampling_params=each).json()
    alone = [ours.generate(prompt, 10, temperature=1, **one) for one in seeded]
    assert tokens(together[:2]) == tokens(alone) != tokens(together[3:]) * 2


def test_a_processor_is_called_once_a_token_in_order(server, cases):
    prompt, answer = cases[0]
    forced = answer[:8] + answer[:8] + [THE] * 40
    options = {"custom_params": {"tokens": forced, "calls": 0}}
    extra = {"custom_logit_processor": Counting.to_str()}
    ours = server("tree replayed").generate(prompt, 16, extra, **options)
    assert ours["output_ids"] == forced[:16]
    assert ours["meta_info"]["spec_verify_ct"] < 12


def test_several_answers(server, cases):
    answers = server("tree replayed").generate(cases[4].prompt, 8, n=3, temperature=2)
    assert len({answer["text"] for answer in answers}) == 3


def test_a_seed_gives_several_answers_and_the_same_ones_again(server, cases):
    def ask(**options):
        return server("tree replayed").generate(cases[4].prompt, 6, temperature=2, **options)

    answers = tokens(ask(n=3, sampling_seed=7))
    assert len({*map(tuple, answers)}) == 3
    second_seed = 7 + 0x9E3779B97F4A7C15 - 2**64  # SGLang 1.0's.
    assert answers[:2] == tokens([ask(sampling_seed=7), ask(sampling_seed=second_seed)])


def test_a_stream_never_splits_a_character(server, tokenizer):
    prompt = tokenizer.encode("你好世界🙂🚀 " * 3)
    sampling = {"temperature": 0, "max_new_tokens": 40, "stop": ["🚀 你好世"]}
    body = {"input_ids": prompt, "sampling_params": sampling}
    streamed = send(server("tree replayed").url, Order(body, stream=True))
    whole = server("plain").generate(prompt, **sampling)["text"]
    assert streamed.chunks[-1] == whole == "你好世界🙂"
    assert all(map(whole.startswith, streamed.chunks))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"beam_width": 2}, "[Bb]eam"),
        ({"temperature": 1, "extra": {"return_sampling_mask": True}}, "return_sampling_mask"),
        ({"extra": {"return_logprob": True, "top_logprobs_num": 10**7}}, "top_logprobs_num"),
        ({"extra": {"return_logprob": True, "token_ids_logprob": [10**7]}}, "token_ids_logprob"),
        ({"temperature": 1, "logit_bias": {"5": 1e39}}, "logit_bias"),
        ({"extra": {"custom_logit_processor": '{"callable": "00"}'}}, "custom_logit_processor"),
    ],
)
def test_refused_by_name(options, named, server, cases):
    ours, (prompt, answer) = server("tree replayed"), cases[5]
    response = ours.request(prompt, 4, **options)
    assert response.status_code == 400
    assert re.search(named, response.text)
    assert ours.generate(prompt, 2)["output_ids"] == answer
