"""Sampled output follows the target's distribution."""

import pytest

from harness.models import layouts
from harness.oracles.reference import answer_logprobs
from harness.oracles.sampling import SIGNIFICANCE, draw_answers, fit
from harness.servers.server import logprobs, rounds


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        pytest.param(
            {"temperature": 1.0},
            [{"temperature": 0.75}, {"temperature": 1.25}],
            marks=pytest.mark.matrix,
        ),
        ({"temperature": 1.5, "top_k": 4, "top_p": 0.9, "min_p": 0.05}, [{"temperature": 0.8}]),
    ],
)
def test_draws_from_the_second_token_on(settings, wrong, server, model, cases):
    draws, answers = draw_answers(server("tree replayed"), model, cases, settings)
    assert 1.25 * sum(rounds(answers)) < 16 * 24  # Drafts were accepted.
    assert fit(draws, **settings) > SIGNIFICANCE
    for change in wrong:
        assert fit(draws, **settings | change) < SIGNIFICANCE


def test_each_request_of_a_batch_keeps_its_own_settings(server, model, cases):
    settings = [{"temperature": 0}, {"temperature": 0.7}, {"temperature": 3.0, "min_p": 0.999}]
    prompts = [cases[0].prompt, cases[2].prompt, cases[3].prompt]
    greedy, warm, near_top = (
        server("tree replayed")
        .post(
            "/generate",
            input_ids=prompts,
            sampling_params=[one | {"max_new_tokens": 20} for one in settings],
            return_logprob=True,
        )
        .json()
    )
    assert greedy["output_ids"] == cases[0].answer[:20]
    assert near_top["output_ids"] == cases[3].answer[:20]
    expected = answer_logprobs(model, prompts[1], warm["output_ids"], temperature=0.7)
    assert logprobs(warm) == pytest.approx(expected, abs=1e-3)


def test_stock_dflash_samples_truly(server, model, cases):
    settings = {"temperature": 1.5, "top_k": 4, "top_p": 0.9, "min_p": 0.05}
    draws, answers = draw_answers(server("stock"), model, cases, settings)
    assert 1.1 * sum(rounds(answers)) < 16 * 24  # Drafts were accepted.
    assert fit(draws, **settings) > SIGNIFICANCE > fit(draws, **settings | {"temperature": 0.8})


@pytest.mark.matrix
def test_stock_dflash_samples_truly_from_a_selectors_drafts(
    serve, trained_drafter, model, cases, tmp_path
):
    drafter = layouts.write(tmp_path / "d", *layouts.dflash2(*layouts.read(trained_drafter)))
    flags = "--speculative-algorithm DFLASH --cuda-graph-bs-decode 1"
    with serve(flags, drafter=drafter) as server:
        draws, _ = draw_answers(server, model, cases, {"temperature": 1.0})
    assert fit(draws, temperature=1.0) > SIGNIFICANCE > fit(draws, temperature=0.7)
