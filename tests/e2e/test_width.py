"""Automatic width. A probe dictates the modes, since the policy's own choice depends on a clock."""

import re

import pytest

from harness.reference import answer_logprobs
from harness.sampling import SIGNIFICANCE, draw_answers, fit
from harness.servers import logprobs, rounds, tokens
from sglang_lilicorr.cli.server import local_session


@pytest.fixture(scope="module")
def automatic(serve):
    flags = "--cuda-graph-bs-decode 1 3 --enable-metrics --decode-log-interval 5"
    probes = ["steps", "scripted_modes", "seeded_requests"]
    with serve(f"--speculative-algorithm LILICORR {flags}", probes) as server:
        yield server


def test_the_policy_tries_the_widths_by_itself(automatic, cases):
    assert automatic.generate(cases[0].prompt, 40)["output_ids"] == cases[0].answer
    state = automatic.state()["lilicorr"]
    assert state["widths"] == [1, 4, 8, 16]
    assert {"1", "4", "8"} <= set(state["steps"])
    assert state["verify_forwards"]["eager"] == 0


def test_any_order_of_widths_is_exact(automatic, model, cases):
    with automatic.scripted([16], [1], [4], [1], [1], [8]) as steps:
        answers = automatic.churn(cases, concurrency=5)
        scored = automatic.generate(cases[0].prompt, 20, extra={"return_logprob": True})
    assert {len(step["parents"]) for step in steps} == {1, 4, 8, 16}
    assert tokens(answers) == [case.answer for case in cases]
    expected = answer_logprobs(model, cases[0].prompt, cases[0].answer[:20])
    assert logprobs(scored) == pytest.approx(expected, abs=1e-3)


def test_a_pause_leaves_the_drafters_memory_whole(automatic, cases):
    prompt, answer = cases[0]
    with automatic.scripted(*[[1]] * 14, *[[16]] * 30) as paused:
        before = automatic.state()["lilicorr"]["draft_forwards"]["replayed"]
        automatic.generate(prompt, 40)
    drafts = automatic.state()["lilicorr"]["draft_forwards"]["replayed"] - before
    with automatic.scripted([16]) as prefilled:
        automatic.generate(prompt + answer[:14], 26)
    assert paused[14:] == prefilled
    assert drafts == len(prefilled) > 4


def test_the_log_and_the_metrics_show_width_and_acceptance(automatic, cases):
    with automatic.scripted([4]):
        automatic.generate(cases[0].prompt, 40)
    assert "LILICORR steps by width, 4: 5" in automatic.log()
    metrics = local_session().get(automatic.url + "/metrics").text
    gauges = dict(re.findall(r"sglang:spec_(\w+)\{.*\} (\S+)", metrics))
    assert float(gauges["num_draft_tokens"]) == 4
    assert 1 < float(gauges["accept_length"]) <= 4


def test_the_sampled_chain_draws_from_the_target(automatic, model, cases):
    settings = {"temperature": 1.2, "top_k": 6, "top_p": 0.9}
    with automatic.scripted([8, True]) as steps:
        draws, answers = draw_answers(automatic, model, cases, settings)
    assert {tuple(step["parents"]) for step in steps} == {(0, 0, 1, 2, 3, 4, 5, 6)}
    assert 1.25 * sum(rounds(answers)) < 16 * 24
    assert fit(draws, **settings) > SIGNIFICANCE
    assert fit(draws, **settings | {"temperature": 0.7}) < SIGNIFICANCE
