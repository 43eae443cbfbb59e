"""Checks of a served answer against transformers, which hold in the precision of either device."""

import pytest
import torch

from harness.oracles.reference import answer_logits, answer_logprobs
from harness.servers.device import ON_GPU, SLACK
from harness.servers.server import logprobs, tokens


def assert_greedy(model, cases, answers):
    """In 16 bits a near tie may go either way, so each token is judged after the served ones."""
    if not ON_GPU:
        assert tokens(answers) == [case.answer for case in cases]
        return
    for case, answer in zip(cases, tokens(answers), strict=True):
        logits = answer_logits(model, case.prompt, answer)
        chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() <= 2 * SLACK
        assert len(answer) == len(case.answer) or answer != case.answer[: len(answer)]


def took_a_later_sibling(step):
    parents = step["parents"]
    return any(parents[node] in parents[1:node] for node in step["path"][1:])


def check_later_siblings(server, model, prompt, length):
    """A later sibling is accepted, and whatever follows it has the target's own probability."""
    with server.recording("steps") as steps:
        answer = server.generate(prompt, length, extra={"return_logprob": True})
    if not any(map(took_a_later_sibling, steps[: answer["meta_info"]["spec_verify_ct"]])):
        pytest.fail("This prompt no longer tests the mask.")
    if server.state()["lilicorr"]["verify_forwards"]["replayed"] == 0:
        pytest.fail("No graph was replayed.")
    expected = answer_logprobs(model, prompt, answer["output_ids"])
    assert logprobs(answer) == pytest.approx(expected, abs=SLACK), "The logprobs differ."
