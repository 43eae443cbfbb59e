"""Tool-use data and LLaMA-Factory's other layouts, and files that were copied out of a chat."""

import json

import pytest

from sglang_lilicorr.bench.prompts import read_groups
from sglang_lilicorr.data import ReadOptions, read_prompts
from sglang_lilicorr.errors import LiLiCorrError

QUESTION = {"role": "user", "content": "Is it raining in Oslo?"}
RESULT = {"role": "tool", "content": '{"rain": true}'}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL_TEXT = json.dumps(CALL)


def read(folder, name, text, say=print):
    (folder / name).write_text(text)
    return list(read_prompts(str(folder / name), ReadOptions(warn=say)))


def part(kind, value):
    return {"type": kind, "value": value}


def calling(count=1, **others):
    calls = [{"id": None, "type": "function", "function": CALL}] * count
    return {"role": "assistant", "content": "", "tool_calls": calls} | others


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"from": "function_call", "value": CALL_TEXT}, calling()),
        ({"from": "function_call", "value": CALL}, calling()),
        ({"from": "function_call", "value": json.dumps([CALL, CALL])}, calling(2)),
        (
            {
                "from": "function_call",
                "value": f"<think>Ask.</think>\n<tool_call>{CALL_TEXT}</tool_call>",
            },
            calling(reasoning_content="Ask."),
        ),
        ({"role": "assistant", "content": None, "function_call": CALL}, calling()),
        (
            {
                "role": "assistant",
                "content": [
                    part("reasoning", "Ask."),
                    part("text", "Wait."),
                    part("tool_call", CALL_TEXT),
                ],
            },
            calling(reasoning_content="Ask.", content="Wait."),
        ),
    ],
)
def test_a_tool_call_stays_in_the_prompt(turn, expected, tmp_path):
    conversation = [
        {"from": "human", "value": QUESTION["content"]},
        turn,
        {"from": "observation", "value": RESULT["content"]},
        {"from": "gpt", "value": "Yes."},
    ]
    record = {"conversations": conversation, "tools": json.dumps([{"name": "weather"}])}
    ((arguments, *turns),) = read(tmp_path, "a.json", json.dumps([record]))
    assert arguments["content"]["tools"][0]["function"]["name"] == "weather"
    assert turns == [QUESTION, expected, RESULT]


def test_parts_preference_pairs_and_histories(tmp_path):
    asked = {"role": "user", "content": [part("text", QUESTION["content"])], "loss_weight": 0}
    answered = {"role": "assistant", "content": [part("text", "Yes.")]}
    records = [
        {"messages": [asked, answered], "tools": "[]"},
        {"chosen_messages": [asked, answered], "rejected_messages": [asked]},
        {"instruction": QUESTION["content"], "system": "Be brief.", "history": [["Hi.", "Hello."]]},
    ]
    earlier = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Hello."},
    ]
    assert read(tmp_path, "a.json", json.dumps(records)) == [
        [QUESTION],
        [QUESTION],
        [*earlier, QUESTION],
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "<image>Who is this?", "images": ["1.jpg"]}, "not text"),
        ([{"role": "user", "content": [part("image_url", "1.jpg")]}], "not text"),
        ([QUESTION, {"from": "function_call", "value": "weather(Oslo)"}, RESULT], "not JSON"),
    ],
)
def test_media_and_broken_calls_are_left_out_and_counted(record, cause, tmp_path):
    said = []
    text = f"{json.dumps([QUESTION])}\n{json.dumps(record)}\n"
    assert read(tmp_path, "a.jsonl", text, said.append) == [[QUESTION]]
    assert "left out 1 row." in said[0] and cause in said[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt\nWhy?\n"Explain\n```\nx = 1\n```\nplease."\n'),
        ("a.csv", "id,prompt\n1,Why?\n"),
        ("a.txt", "Why?\nHow?\n"),
        ("a.jsonl", '"Why?"\n"How?"\n'),
        ("a.json", '[\n"Why?"\n]\n'),
    ],
)
def test_a_markdown_fence_around_a_file_changes_nothing(name, text, tmp_path):
    assert read(tmp_path, name, f"\n```{name[2:]}\n{text}```\n\n") == read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Here it is:\n```csv\nprompt\nWhy?\n```\nEnjoy!\n", "line 5: .*Markdown fence"),
        ("a.txt", "```\nWhy?\n```\nEnjoy!\n", "line 3: .*Markdown fence"),
        ("a.txt", '```json\n{"prompt": "Why?"}\n```\n', "line 2: this is JSON"),
        ("a.txt", "Why?\nHow\0?\n", "line 2: .*NUL"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(name, text, message, tmp_path):
    with pytest.raises(LiLiCorrError, match=message):
        read(tmp_path, name, text)


def test_a_category_is_one_however_its_accents_are_stored(tmp_path):
    (tmp_path / "a.csv").write_text("category,prompt\ncaf\u00e9,Why?\ncafe\u0301,How?\n")
    (prompts,) = read_groups(str(tmp_path / "a.csv"), None, ["Cafe\u0301"]).values()
    assert len(prompts) == 2
