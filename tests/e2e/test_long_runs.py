"""SmolLM2 on texts that repeat, so that a stop or a dead end falls inside a long accepted run."""

import json
import re

import pytest

from harness.models.agent import call
from harness.servers.versions import BEFORE_1_0
from harness.soak import chats
from harness.soak.sessions import Conversation, converse, difference

pytestmark = pytest.mark.slow

ABC = "a b c " * 10 + "a"


def test_a_grammar_under_ignore_eos_ends_as_in_plain_decoding(server, tokenizer):
    prompt = tokenizer.encode('{"a":1}<|im_end|>\n' * 8)
    answer = server("tree replayed").generate(prompt, 20, regex=r'\{"a":1\}', ignore_eos=True)
    assert answer["output_ids"] == [39428, 81, 1799, 33, 109, 2, *[198] * BEFORE_1_0]


def test_a_session_holds_no_token_from_past_the_stop(server):
    turn = "a b c<|im_end|>\n" * 6 + "a", {"max_new_tokens": 16}
    answers = converse(server("tree replayed").url, Conversation(False, [turn] * 3))
    assert [answer["meta_info"]["prompt_tokens"] for answer in answers] == [31, 65, 99]


def test_correct_drafts_are_returned_ones(server, tokenizer):
    info = server("tree replayed").generate(tokenizer.encode(ABC), 3)["meta_info"]
    assert (info["spec_num_correct_drafts"], info["spec_correct_drafts_histogram"]) == (1, [0, 1])


def test_a_node_off_the_path_may_have_no_token_left(server, tokenizer):
    options = {"temperature": 1, "top_p": 0.9, "regex": " red( cat!| dog)"}
    options["logit_bias"] = {2382: 50, 2767: 50, 17: -1e39 if BEFORE_1_0 else -1e30}
    answer = server("tree replayed").generate(tokenizer.encode(" red cat sat." * 3), 8, **options)
    assert answer["text"] == " red dog"


@pytest.mark.matrix
class TestWithParsers:
    """Against a stock server without any probe."""

    @pytest.fixture(scope="class")
    def pair(self, serve, room):
        flags = "--tool-call-parser qwen --reasoning-parser deepseek-r1"
        flags += " --enable-streaming-session --cuda-graph-bs-decode 1"
        random_widths = ["harness.probes.agents:random_widths"]
        with (
            serve(f"{flags} --speculative-algorithm LILICORR", random_widths) as ours,
            serve(flags) as plain,
        ):
            yield ours, plain

    @pytest.mark.parametrize(
        ("said", "values"),
        [
            ("I will call f now. ", [7, 8]),
            ("Sure, let me check the weather in Paris for you. ", [1]),
        ],
    )
    def test_streamed_text_and_calls(self, said, values, pair):
        """The model copies the thought. SGLang applies the regex to what follows it."""
        text = said + "\n".join(call("add", x=x) for x in values)
        body = chats.body_for(chats.CHAT, "Repeat: " + f"Hm.</think>{text}" * 2, 120, stream=True)
        body |= {"regex": re.escape(text)}
        (pair[0].folder / "widths").write_text("16")
        mine, right = (chats.ask(one.url, chats.CHAT, body) for one in pair)
        deltas = [choice["delta"] for event in mine[1:] for choice in event["choices"]]
        parts = [one["function"] for delta in deltas for one in delta.get("tool_calls") or ()]
        assert "".join(delta.get("content") or "" for delta in deltas).startswith(said.strip())
        arguments = "".join(part["arguments"] or "" for part in parts)
        assert arguments == "".join(json.dumps({"x": x}) for x in values)
        assert mine == right

    def test_reasoning_tokens(self, pair, tokenizer):
        answer = pair[0].generate(tokenizer.encode(ABC), 5, {"require_reasoning": True})
        assert answer["meta_info"]["reasoning_tokens"] == 5

    @pytest.mark.parametrize("width", ["1", "4", "8", "16"])
    def test_a_streaming_session(self, width, pair):
        (pair[0].folder / "widths").write_text(width)
        turns = [(text, {"max_new_tokens": 5}) for text in ("The capital of France is", ". The")]
        assert difference(*(converse(one.url, Conversation(True, turns)) for one in pair)) is None
