import csv
import gzip
import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_lilicorr.data import ReadOptions, chat, read_prompts
from sglang_lilicorr.errors import LiLiCorrError
from tests.training.tiny import tiny_target

A, B = "Name three rivers, please; be brief.", 'Is "café" French?'
QUOTED_A, QUOTED_B = f'"{A}"', '"Is ""café"" French?"'
WITH_TOOLS = {"prompt": "a", "tools": [{"name": "f"}, {"name": "g"}]}


def user(text):
    return {"role": "user", "content": text}


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(folder, name, data, *options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(read_prompts(str(folder / name), ReadOptions(*options)))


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
    "titled.csv": f"Prompts\nid,Prompt\n1,{QUOTED_A}\n2,{QUOTED_B}\n",
    "titled-by-excel.csv": f"Prompts,\n,\nid,Prompt\n1,{QUOTED_A}\n2,{QUOTED_B}\n",
    "titled-column.csv": f"Prompts\nprompt\n{A}\n{QUOTED_B}\n",
    "batch.jsonl": jsonl(*({"custom_id": p, "body": {"messages": [user(p)]}} for p in (A, B))),
    **dict.fromkeys(
        ("log.jsonl", "log.txt", "host_0.log.2026-01-01_10"),
        "".join(f"[2026-01-01 10:00:00] {jsonl({'obj': {'messages': [user(p)]}})}" for p in (A, B)),
    ),
    "tabs.tsv": f"prompt\tid\n{A}\t1\n{B}\t2\n",
}
SAVED = {
    "as is": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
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
        ("a.jsonl", jsonl([{"role": "narrator", "content": "a"}]), 1, "'narrator'"),
        ("a.jsonl", jsonl({"prompt": "a", "tools": 3}), 1, "list of functions"),
        ("a.jsonl", jsonl(WITH_TOOLS | {"tool_choice": {"function": "f"}}), 1, "tool_choice"),
        ("a.txt", "[12:00:00] Receive: obj=GenerateReqInput(", 1, "--log-requests-format json"),
        ("a.json", '{"data": [\n"a",\n"b",\n{"body": "c"}\n]}', 4, "among 'body'"),
        ("a.json", '[\n"a",\n"b"\n"c"]', 4, "not valid JSON"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,unquoted, comma\n', 4, "3 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"never closed\n3,b\n', 3, "quotes"),
        ("a.csv", "\nprompt;question\na;b\n", 2, "--prompt-field"),
        ("a.csv", "What is rain?\nWhat is snow?\n", 1, "no header"),
        ("a.txt", "tea\ncafé\n".encode("cp1252"), 2, "not UTF-8"),
        ("a.csv", "prompt\rtea\rcafé\r".encode("mac_roman"), 3, "not UTF-8"),
        pytest.param("a.txt", b"tea\r\n" * 5000 + b"caf\xe9\r\n", 5001, "not UTF-8", id="late"),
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


@pytest.mark.parametrize(("function", "offered"), [({"name": "g"}, ["g"]), (None, ["f", "g"])])
def test_tool_choice_narrows_the_tools_only_if_it_names_one(tmp_path, function, offered):
    record = WITH_TOOLS | {"tool_choice": {"function": function}}
    ((arguments, _),) = read(tmp_path, "a.jsonl", jsonl(record))
    assert [tool["function"]["name"] for tool in arguments["content"]["tools"]] == offered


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
    assert "left out 1 row. The first is row 2" in caplog.text
    assert list(read_prompts(f"{tmp_path}:default@test")) == [[user("b")]]
    with pytest.raises(LiLiCorrError, match="no split 'dev', only train, test"):
        list(read_prompts(f"{tmp_path}@dev"))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": " "}, "empty"),
        ({"id": 1, "prompt": None}, "empty"),
        ({}, "empty"),
        ([{"role": "assistant", "content": "a"}], "no user message"),
        ([user([{"type": "image_url"}])], "not text"),
    ],
)
def test_a_row_without_a_prompt_of_text_is_left_out_and_counted(tmp_path, record, cause):
    said = []
    assert read(tmp_path, "a.jsonl", jsonl(A, record, record), None, None, said.append) == [
        [user(A)]
    ]
    assert len(said) == 1 and "left out 2 rows. The first is line 2" in said[0] and cause in said[0]
    with pytest.raises(LiLiCorrError, match=f"holds no prompts.*{cause}"):
        read(tmp_path, "a.jsonl", jsonl(record))


def test_other_columns_are_used_or_named(tmp_path):
    said, table = [], "System_Prompt,context,prompt,Answer\nBe brief.,Facts.,Why?,x\n,,,y\n"
    assert read(tmp_path, "a.csv", table, None, None, said.append) == [
        [{"role": "system", "content": "Be brief."}, user("Facts.\n\nWhy?")]
    ]
    assert "left out 1 row." in said[0] and said[1].endswith("not used: 'answer'.")


def test_gzip_parquet_and_a_named_encoding(tmp_path):
    clean = [[user(A)], [user(B)]]
    for name in ("strings.jsonl", "commas.csv"):
        assert read(tmp_path, f"{name}.GZ", gzip.compress(SAME[name].encode())) == clean
    assert read(tmp_path, "a.txt", SAME["plain.txt"].encode("cp1252"), None, "cp1252") == clean
    table = pyarrow.table({"messages": [[user(A)], None, [user(B)]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert list(read_prompts(str(tmp_path / "a.parquet"))) == clean
    for name, data in (("a.jsonl.gz", gzip.compress(b'"a"\n' * 99)[:-9]), ("b.parquet", b"PAR1")):
        with pytest.raises(LiLiCorrError, match="cannot be read"):
            read(tmp_path, name, data)
    with pytest.raises(LiLiCorrError, match="--encoding base64 is unknown"):
        ReadOptions(encoding="base64")


def test_a_templated_text_and_a_completion_are_used_as_they_are(tmp_path):
    tokenizer, text = tiny_target().tokenizer, "<s> user w1 </s> assistant\n"
    records = {"text": text}, {"body": {"prompt": "w1 w2"}}, {"body": {"prompt": [5, 6]}}
    prompts = read(tmp_path, "a.jsonl", jsonl(*records))
    assert prompts[0][0]["content"] == text
    assert [chat.encode(tokenizer, one) for one in prompts] == [[0, 3, 8, 1, 4], [8, 9], [5, 6]]


def test_a_log_gives_each_whole_request_once(tmp_path):
    def entry(event, **request):
        return f"[2026-01-01 10:00:00] {jsonl({'event': f'request.{event}', 'obj': request})}"

    log = "[2026-01-01 10:00:00] The server is fired up\n"
    log += entry("received.openai", messages=[user(A)]) + entry("received", input_ids=[1, 2])
    log += entry("received", text=["a", "b"]) + entry("finished", input_ids=[1, 2])
    log += (
        entry("received", text="x" * 1024 + "..." + "x" * 1024) + entry("received", text="c")[:50]
    )
    said = []
    prompts = read(tmp_path, "a.log", log, None, None, said.append)
    assert [prompt[0]["content"] for prompt in prompts] == [[1, 2], "a", "b"]
    assert "left out 2 rows" in said[0] and "--log-requests-level 3" in said[1]
