"""Running requests that take their token inside another's prefill."""

import random

import pytest

from harness.servers.server import rounds, tokens
from harness.soak import agents
from harness.soak.orders import reads_the_answer
from harness.soak.traffic import held_slots

FLAGS = "--enable-mixed-chunk --chunked-prefill-size 16 --max-total-tokens 4096"


@pytest.fixture(
    scope="module",
    params=["", pytest.param("--disable-overlap-schedule", marks=pytest.mark.matrix)],
)
def mixing(request, zygote, models):
    with agents.serve_ours(zygote, models, f"{FLAGS} {request.param}") as server:
        yield server


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2, "sampling_seed": 4},
        {"frequency_penalty": 2, "temperature": 3, "sampling_seed": 2},
        {"regex": "<think>[a-z]{3} [0-9]{5} [A-Z]{9}"},
        {"ebnf": 'root ::= "<think>3 and then 8."', "ignore_eos": True},
        {"custom_params": {"back": 1}, "processor": reads_the_answer().to_str()},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_request_beside_a_long_prefill_is_exact(options, mixing, plain, adding):
    options = dict(options)
    processor = options.pop("processor", None)
    prompts = [adding, [200, 201, 202] * 60 + adding]
    params = [{"temperature": 0, "max_new_tokens": 40} | one for one in (options, {})]
    mixing.flush()
    mixing.generate([5], 1, **options)  # A grammar that has yet to compile would come too late.
    mine = mixing.post(
        "/generate",
        input_ids=prompts,
        sampling_params=params,
        custom_logit_processor=[processor, None],
    ).json()
    first = plain.generate(adding, 40, {"custom_logit_processor": processor}, **options)
    assert tokens(mine) == tokens([first, plain.generate(prompts[1], 40)])
    assert mine[0]["meta_info"]["finish_reason"] == first["meta_info"]["finish_reason"]
    drafts = mine[0]["meta_info"].get("spec_num_correct_drafts", 0)
    assert len(first["output_ids"]) - drafts - rounds(mine)[0] > 5  # Drawn inside prefills.


def test_any_mix_of_requests_is_exact(mixing, plain, tokenizer):
    seen, lines = agents.soak(mixing.url, plain.url, tokenizer, random.Random(1), 48, clients=8)
    assert seen["faults"] == 0, lines
    assert held_slots(mixing.url) == 0
