"""What `lilicorr bench` reads, and what it refuses before it starts a server."""

import json

import pytest
from typer.testing import CliRunner

from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli import app
from sglang_lilicorr.cli.bench.load import REPEAT, before_repeating
from sglang_lilicorr.cli.bench.prompts import read_groups
from sglang_lilicorr.errors import LiLiCorrError


@pytest.fixture
def questions(tmp_path):
    rows = [
        {"question_id": 1, "category": "writing", "turns": ["A poem.", "Now shorter."]},
        {"question_id": 2, "category": "math_reasoning", "turns": ["2 + 2?"]},
        {"question_id": 3, "Category": " Math ", "Turns": ["3 + 3?"]},
    ]
    path = tmp_path / "question.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_spec_bench_gives_first_turns_by_category(questions):
    groups = read_groups(questions, None, ["mt_bench", "math_reasoning"])
    texts = {name: [turn["content"] for (turn,) in prompts] for name, prompts in groups.items()}
    assert texts == {"mt_bench": ["A poem.", "3 + 3?"], "math_reasoning": ["2 + 2?"]}
    assert len(read_groups(questions, None, [])["all"]) == 3


def test_an_answer_is_cut_where_its_repeat_starts():
    opening, loop = [100, 101, 102], list(range(5))
    assert before_repeating(opening + loop * 8) == 8
    almost = [*range(REPEAT - 1), 99, *range(REPEAT - 1), 98]
    assert before_repeating(almost) == len(almost)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--category poetry", "Use one of math, math_reasoning, writing"),
        ("--samples 2 --concurrency 4", "needs 8 different prompts, but has 3"),
        ("--temperature inf", "finite"),
        ("--model-path some/other", "Add --draft-model-path"),
        ("-- --speculative-num-steps 3", "sets --speculative-num-steps"),
        ("--output {earlier}", "earlier run"),
        ("--output {earlier}/results.json/below", "Cannot make"),
    ],
)
def test_refusals(flags, message, questions, tmp_path, smollm):
    (tmp_path / "results.json").write_text("{}")
    args = f"bench --model-path {DEMO_TARGET} --prompts {questions} --output {tmp_path}/out {flags}"
    with pytest.raises(LiLiCorrError, match=message):
        CliRunner().invoke(app, args.format(earlier=tmp_path).split(), catch_exceptions=False)
