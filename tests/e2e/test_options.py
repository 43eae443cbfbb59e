"""A request option gives what plain decoding gives, or is refused by name."""

import re

import pytest
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

from tests.support.servers import logprobs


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


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frequency_penalty": 1.5}, "frequency_penalty"),
        ({"presence_penalty": 1.5}, "presence_penalty"),
        ({"repetition_penalty": 1.6}, "repetition_penalty"),
        ({"min_new_tokens": 3}, "min_new_tokens"),
        ({"regex": "a+"}, "regex"),
        ({"json_schema": "{}"}, "json_schema"),
        ({"ebnf": 'root ::= "a"'}, "ebnf"),
        ({"temperature": 1.0, "sampling_seed": 1}, "seed"),
        ({"beam_width": 2}, "[Bb]eam"),
        ({"extra": {"return_sampling_mask": True}}, "return_sampling_mask"),
        ({"extra": {"return_hidden_states": True}}, "return_hidden_states"),
        (
            {
                "extra": {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()},
                "custom_params": {"token_ids": [5]},
            },
            "custom_logit_processor",
        ),
    ],
)
def test_refused_by_name(options, named, server, cases):
    ours, (prompt, answer) = server("tree replayed"), cases[5]
    response = ours.request(prompt, 4, **options)
    assert response.status_code == 400
    assert re.search(named, response.text)
    assert ours.generate(prompt, 2)["output_ids"] == answer
