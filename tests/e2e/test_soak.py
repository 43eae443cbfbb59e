"""The short form of `benchmarks.soak`."""

import random

import pytest

from harness.soak import speculative
from harness.soak.orders import random_order
from harness.soak.traffic import Order, held_slots, send


@pytest.mark.parametrize(
    "name", [pytest.param("tree replayed", marks=pytest.mark.matrix), "cramped"]
)
def test_random_requests_get_plain_answers(name, server, tokenizer):
    rng = random.Random(name)
    orders = [random_order(rng, tokenizer, longest=20) for _ in range(20)]
    seen, lines = speculative.soak(server(name).url, server("plain").url, orders, clients=6)
    assert seen["faults"] == 0, lines
    assert seen["equal"] > 12
    assert seen["accepted drafts"] > 0
    assert held_slots(server(name).url) == 0


def test_a_wrong_answer_is_a_fault_and_no_tie(server, cases):
    body = {
        "input_ids": cases[0].prompt,
        "sampling_params": {"temperature": 0, "max_new_tokens": 4},
    }
    plain = send(server("plain").url, Order(body))
    wrong = server("plain").generate(cases[0].prompt, 4, logit_bias={cases[0].answer[2]: -50})
    verdict, detail = speculative.judge(server("plain").url, plain, wrong, plain)
    assert verdict == "faults"
    assert detail.startswith("token 2, logit margin")
