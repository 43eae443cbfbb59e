"""Accepted tokens that were not returned leave no trace, at any order of widths."""

import re

import pytest

from harness.soak.sessions import Conversation, converse, difference
from harness.soak.traffic import held_slots
from sglang_lilicorr.http_client import local_session

pytestmark = pytest.mark.slow

ASK = "<|im_start|>user\nAdd twice 3<|im_end|><|im_start|>assistant\n"
ENDINGS = {
    "length": [{"max_new_tokens": count} for count in (5, 2, 1, 0, 17)],
    "stop": [{"max_new_tokens": 40, "stop": [stop]} for stop in ("and", "will", "name")],
    "stop token": [{"max_new_tokens": 70}] * 3,
}


@pytest.mark.parametrize("only", ["1", "16", "1,4,8,16"])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("is_streaming", [False, True])
def test_a_session_holds_only_what_was_returned(is_streaming, ending, only, ours, plain, widths):
    conversation = Conversation(is_streaming, [(ASK, params) for params in ENDINGS[ending]])
    with widths(only):
        answers = converse(ours.url, conversation)
    assert difference(answers, converse(plain.url, conversation)) is None
    assert answers[-1]["meta_info"]["cached_tokens"] > 0
    assert held_slots(ours.url) == 0


def test_the_prefix_cache_ends_with_the_answer(ours, adding, widths):
    whole = ours.generate(adding, 40)["output_ids"]
    for length in range(10, 16):
        with widths("16"):
            ours.flush()
            ours.generate(adding, length)
            cached = ours.generate(adding + whole, 1)["meta_info"]["cached_tokens"]
        assert cached == len(adding) + length - 1


def test_reasoning_tokens_are_returned_ones(ours, adding, widths):
    with widths("16"):
        answers = [ours.generate(adding, n, {"require_reasoning": True}) for n in range(1, 6)]
    assert [one["meta_info"]["reasoning_tokens"] for one in answers] == [1, 2, 3, 4, 5]


def metrics(server):
    text = local_session().get(server.url + "/metrics").text
    decoded = re.search(r'realtime_tokens_total\{.*mode="decode".*\} (\S+)', text)
    return float(decoded[1]) if decoded else 0


def test_acceptance_figures_count_each_steps_width_and_returned_tokens(ours, adding):
    for length in (3, 12, 25, 40):
        ours.flush()
        decoded, lines = metrics(ours), len(ours.log().splitlines())
        with ours.recording("widths") as steps:
            info = ours.generate(adding, length)["meta_info"]
        verifies, histogram = info["spec_verify_ct"], info["spec_correct_drafts_histogram"]
        correct, proposed = length - 1 - verifies, sum(steps[:verifies]) - verifies
        assert (info["spec_num_correct_drafts"], sum(histogram)) == (correct, verifies)
        assert sum(count * drafts for drafts, count in enumerate(histogram)) == correct
        assert info["spec_num_proposed_drafts"] == proposed
        assert info["spec_accept_rate"] == correct / max(proposed, 1)
        assert metrics(ours) - decoded == length - 1
        log = "\n".join(ours.log().splitlines()[lines:])
        logged = re.findall(r"accept len: (\S+), accept rate: (\S+),", log)[:verifies]
        assert sum(float(tokens) for tokens, _ in logged) == length - 1
        for (tokens, rate), width in zip(logged, steps, strict=False):
            assert float(rate) == pytest.approx((float(tokens) - 1) / max(width - 1, 1), abs=0.01)
    assert len({*steps}) > 2


def test_no_new_tokens_have_no_logprobs(ours, plain, adding):
    extra = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    mine, right = (one.generate(adding, 0, extra)["meta_info"] for one in (ours, plain))
    assert mine["output_token_logprobs"] == right["output_token_logprobs"] == []
    scores = (one["output_token_ids_logprobs"][0][0][0] for one in (mine, right))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)
