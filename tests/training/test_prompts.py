import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_lilicorr.data import read_prompts
from sglang_lilicorr.errors import LiLiCorrError

A, B = "Name three rivers, please; be brief.", 'Is "café" French?'
QUOTED_A, QUOTED_B = f'"{A}"', '"Is ""café"" French?"'


def user(text):
    return {"role": "user", "content": text}


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(folder, name, data, field=None):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_prompts(str(folder / name), field))


SAME = {
    "plain.txt": f"{A}\n{B}\n",
    "strings.jsonl": jsonl(A, B),
    "keys.JSONL": jsonl({"Prompt": A, "id": 1}, {" QUESTION ": B}),
    "openai.jsonl": jsonl({"messages": [user(A)]}, [user([{"type": "text", "text": B}])]),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": "x"}]}
            for p in (A, B)
        ],
        indent=2,
    ),
    "spec-bench.jsonl": jsonl({"category": "qa", "turns": [A, B]}, {"prompt": B, "turns": 1}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"prompt": A}, {"prompt": B}]}),
    "lines-named.json": jsonl({"prompt": A}, {"prompt": B}),
    "indented.jsonl": json.dumps([A, B], indent=1),
    "commas.csv": f"id,prompt\n1,{QUOTED_A}\n2,{QUOTED_B}\n",
    "semicolons.csv": f"ID;Prompt\n1;{QUOTED_A}\n;\n2;{QUOTED_B}\n",
    "excel.csv": f"sep=;\nMy prompts;\nid; PROMPT \n1; {QUOTED_A}\n2; {QUOTED_B}",
    "one-column.csv": f"prompt\n{A}\nprompt\n{QUOTED_B}\n",
    "tabs.tsv": f"prompt\tid\n{A}\t1\n{B}\t2\n",
}
SAVED = {
    "as is": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", SAME)
def test_every_way_to_save_gives_the_same_prompts(tmp_path, name, saved):
    assert read(tmp_path, name, SAVED[saved](SAME[name])) == [[user(A)], [user(B)]]


@pytest.mark.parametrize(
    ("name", "data", "line", "cause"),
    [
        ("a.jsonl", '"a"\n\n{"prompt": "b",}\n', 3, "not valid JSON"),
        ("a.jsonl", '"a"\n{"prompt": "b", "question": "c"}\n', 2, "--prompt-field"),
        ("a.jsonl", '{"prompt": "b", "prompt": "c"}\n', 1, "Rename one"),
        ("a.jsonl", '{"body": "b"}\n', 1, "among 'body'"),
        ("a.jsonl", '"a"\n{"prompt": 7}\n', 2, "must be text"),
        ("a.jsonl", '{"prompt": " "}\n', 1, "empty"),
        ("a.jsonl", '{"id": 1, "prompt": null}\n', 1, "empty"),
        ("a.jsonl", "{}\n", 1, "empty"),
        ("a.jsonl", jsonl([{"role": "assistant", "content": "a"}]), 1, "no user message"),
        ("a.jsonl", jsonl([{"role": "narrator", "content": "a"}]), 1, "'narrator'"),
        ("a.jsonl", jsonl([user([{"type": "image_url"}])]), 1, "not text"),
        ("a.json", '{"data": [\n"a",\n"b",\n{"body": "c"}\n]}', 4, "among 'body'"),
        ("a.json", '[\n"a",\n"b"\n"c"]', 4, "not valid JSON"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,unquoted, comma\n', 4, "3 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n', 3, "quotes"),
        ("a.csv", "\nprompt;question\na;b\n", 2, "--prompt-field"),
        ("a.csv", "What is rain?\nWhat is snow?\n", 1, "no header"),
        ("a.txt", "tea\ncafé\n".encode("cp1252"), 2, "not UTF-8"),
        ("a.txt", '{"prompt": "a"}\n', 1, ".jsonl"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_line(tmp_path, name, data, line, cause):
    with pytest.raises(LiLiCorrError, match=f"{name}, line {line}: .*{cause}"):
        read(tmp_path, name, data)


def test_missing_empty_and_unknown_files(tmp_path):
    with pytest.raises(LiLiCorrError, match="cannot be read"):
        list(read_prompts(str(tmp_path / "absent.jsonl")))
    with pytest.raises(LiLiCorrError, match="holds no prompts"):
        read(tmp_path, "a.csv", "prompt\n\n")
    with pytest.raises(LiLiCorrError, match="does not tell the format"):
        read(tmp_path, "a.xlsx", "a")


def test_the_named_field_settles_an_ambiguity(tmp_path):
    assert read(tmp_path, "a.csv", "prompt;Question\na;b\n", "question") == [[user("b")]]


def test_history_stays_and_the_last_answer_goes(tmp_path):
    reply = {"role": "assistant", "content": "b"}
    record = {"system": "s", "messages": [user("a"), reply, user("c"), reply]}
    alpaca = {"instruction": "Translate.", "input": "chat", "output": "cat"}
    assert read(tmp_path, "a.jsonl", jsonl(record, alpaca)) == [
        [{"role": "system", "content": "s"}, user("a"), reply, user("c")],
        [user("Translate.\n\nchat")],
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.text(',;"\t\n aé[{', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, prompts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    assert list(read_prompts(str(path))) == [[user(prompt.strip())] for prompt in prompts]


def test_a_data_set_is_streamed_by_split(tmp_path, caplog):
    (tmp_path / "train.jsonl").write_text(jsonl({"question": "a"}, {"question": ""}))
    (tmp_path / "test.jsonl").write_text(jsonl({"question": "b"}))
    assert list(read_prompts(str(tmp_path))) == [[user("a")]]
    assert "left out 1 rows. The first is row 2" in caplog.text
    assert list(read_prompts(f"{tmp_path}:default@test")) == [[user("b")]]
    with pytest.raises(LiLiCorrError, match="no split 'dev', only train, test"):
        list(read_prompts(f"{tmp_path}@dev"))
