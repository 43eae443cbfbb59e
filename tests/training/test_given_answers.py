"""The answers that files and logs hold beside their prompts, and the labels made of them."""

import json

import pytest
import torch

from sglang_lilicorr.data import ReadOptions, chat, read_prompts
from sglang_lilicorr.data.given_answers import split_answer
from sglang_lilicorr.hf_target.generate import Answer
from sglang_lilicorr.training.batches import Sample, block_labels
from tests.training.tiny import tiny_target

ASKED = {"role": "user", "content": "w1"}
ANSWERED = {"role": "assistant", "content": "w2 w3"}


def read(path):
    warnings = []
    options = ReadOptions(warn=warnings.append, with_answers=True)
    pairs = [split_answer(conversation) for conversation in read_prompts(str(path), options)]
    assert [prompt for prompt, _ in pairs] == list(read_prompts(str(path)))
    return [answer for _, answer in pairs], warnings


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"messages": [ASKED, ANSWERED]}, ANSWERED),
        ([ASKED, {"role": "assistant", "content": "earlier"}, ASKED, ANSWERED], ANSWERED),
        (
            {
                "conversations": [
                    {"from": "human", "value": "w1"},
                    {"from": "gpt", "value": "w2 w3"},
                ]
            },
            ANSWERED,
        ),
        ({"instruction": "w1", "input": "", "Output": " w2 w3\r\n"}, ANSWERED),
        ({"problem": "w1", "answer": "4", "solution": "w2 w3"}, ANSWERED),
        ({"messages": [ASKED]}, None),
        ({"messages": [ASKED, {"role": "assistant", "content": 7}]}, None),
        ({"question": "w1", "answer": 4}, None),
        ({"question": "w1", "answer": " "}, None),
        ("w1", None),
    ],
)
def test_a_records_answer_is_found(record, wanted, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(record))
    assert read(tmp_path / "p.jsonl")[0] == [wanted] * 2


def test_a_column_of_answers_is_not_called_unused(tmp_path):
    (tmp_path / "p.csv").write_text("Question;Response;Id\nw1;w2 w3;1\nw4;;2\n")
    answers, (warning,) = read(tmp_path / "p.csv")
    assert answers == [ANSWERED, None]
    assert "'id'" in warning and "response" not in warning


def test_a_log_gives_each_request_its_own_whole_answer(tmp_path):
    def finished(rid, tokens, count):
        out = {"output_ids": tokens, "meta_info": {"completion_tokens": count}}
        return {"event": "request.finished", "rid": rid, "obj": {"rid": rid}, "out": out}

    entries = [
        {"event": "request.received", "obj": {"rid": ["a", "b"], "input_ids": [[7], [8]]}},
        {"event": "request.received", "obj": {"rid": "streamed", "text": "w1"}},
        {"event": "request.received", "obj": {"rid": "unfinished", "text": "w2"}},
        finished("b", [11, 12], 2),
        finished("streamed", [13], 9),
        finished("a", [9, 10], 2),
    ]
    (tmp_path / "r.log").write_text("".join(f"[now] {json.dumps(e)}\n" for e in entries))
    assert read(tmp_path / "r.log")[0] == [[9, 10], [11, 12], None, None]


@pytest.mark.parametrize("changes", [{}, {"template": None}])
def test_an_answer_is_encoded_as_the_target_would_end_it(changes):
    tokenizer = tiny_target(**changes).tokenizer
    assert tokenizer.decode(chat.encode_answer(tokenizer, [ASKED], ANSWERED)) == "w2 w3 </s>"
    assert [chat.encode_answer(tokenizer, [ASKED], ids) for ids in ([9], [9, 999])] == [[9], []]


@pytest.mark.parametrize(
    ("is_given", "tokens", "reached"),
    [(True, [3, 9, 5], [True, True, False]), (False, [3, 4, 5], [True, True, True])],
)
def test_a_given_answers_labels_are_the_targets_and_end_where_it_departs(is_given, tokens, reached):
    top_ids = torch.tensor([[0], [2], [3], [9], [5]])
    answer = Answer(torch.arange(1, 6), 1, None, top_ids, top_ids * 0.0, is_given=is_given)
    labels = block_labels([Sample(answer, torch.tensor([1]), None)], slots=3)
    assert (labels.tokens.tolist(), labels.is_reached.tolist()) == ([tokens], [reached])
