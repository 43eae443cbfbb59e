"""Sampled output follows the target's distribution."""

import pytest
import torch
from scipy.stats import kstest, norm

from tests.support.reference import answer_logits, answer_logprobs
from tests.support.servers import logprobs, rounds

SIGNIFICANCE = 1e-3


def fit(draws, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """The p-value that each (logits, token) is a draw from these settings.

    Favouring or avoiding drafted tokens, which are the likely ones, fails two tests. With tokens
    ranked by probability, the mass above a fair draw plus a uniform share of its own is uniform.
    And the draws' total surprise is normal about their total entropy.
    """
    logits, drawn = (torch.cat(part) for part in zip(*draws, strict=True))
    probs, order = (logits / temperature).softmax(-1).sort(descending=True)
    kept = (probs.cumsum(-1) - probs <= top_p) & (probs >= min_p * probs[:, :1])
    probs = (probs * kept)[:, :top_k]
    probs /= probs.sum(-1, keepdim=True)
    is_drawn = order[:, :top_k] == drawn[:, None]
    own, through = ((x * is_drawn).sum(-1) for x in (probs, probs.cumsum(-1)))
    if not own.all():
        return 0.0
    share = torch.rand(len(own), generator=torch.Generator().manual_seed(0))
    entropy = -probs.xlogy(probs).sum(-1)
    variance = probs.sqrt().xlogy(probs).square().sum(-1) - entropy**2
    deviations = (own.log() + entropy).sum() / variance.sum().sqrt()
    return 2 * min(kstest(through - share * own, "uniform").pvalue, 2 * norm.sf(deviations.abs()))


@pytest.mark.parametrize(
    ("settings", "wrong"),
    [
        ({"temperature": 1.0}, [{"temperature": 0.75}, {"temperature": 1.25}]),
        ({"temperature": 1.5, "top_k": 4, "top_p": 0.9, "min_p": 0.05}, [{"temperature": 0.8}]),
    ],
)
def test_draws_from_the_second_token_on(settings, wrong, server, model, cases):
    draws, answers = [], []
    for index in range(16):
        prompt = cases[index % 4].prompt
        answer = server("tree replayed").generate(
            prompt, 25, extra={"rid": f"{settings} {index}"}, ignore_eos=True, **settings
        )
        ids = answer["output_ids"]
        draws.append((answer_logits(model, prompt, ids)[1:], torch.tensor(ids[1:])))
        answers.append(answer)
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
