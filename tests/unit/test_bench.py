"""What `lilicorr bench` reads, and what it refuses before it starts a server."""

import json
import os
import random
from contextlib import nullcontext

import pytest
from matplotlib.figure import Figure
from rich.console import Console
from typer.testing import CliRunner

from sglang_lilicorr import envs
from sglang_lilicorr.bench import measure, result_files, systems
from sglang_lilicorr.bench.load import REPEAT, Reply, Turn, before_repeating
from sglang_lilicorr.bench.prompts import read_groups, sample, trained_on, warm_ups
from sglang_lilicorr.bench.speculative import SpeculativeBenchmark
from sglang_lilicorr.bench.stats import ratio
from sglang_lilicorr.bundled import DEMO_DRAFTER
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import HttpClient
from sglang_lilicorr.local_server import Launched
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.spool import Spool
from tests.training.tiny import tiny_target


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


@pytest.mark.parametrize(("repeats", "batches"), [(3, 1), (3, 8), (1, 5)])
def test_an_interval_holds_the_true_ratio_in_most_runs(repeats, batches):
    rng = random.Random(0)

    def rounds(speed, costs):
        replies = [Reply([0] * 50, 49, 0, 0)]
        return [
            [Turn(replies, cost / speed * rng.lognormvariate(0, 0.1)) for cost in costs]
            for _ in range(repeats)
        ]

    figures = []
    for _ in range(300):
        costs = [rng.uniform(1, 2) for _ in range(batches)]
        figures.append(ratio(rounds(1.5, costs), rounds(1, costs)))
    assert 0.9 < sum(one["low"] < 1.5 < one["high"] for one in figures) / 300 < 0.99


def test_trained_prompts_are_counted_and_warm_ups_are_never_measured(tmp_path):
    tokenizer = tiny_target().tokenizer
    prompts = [[{"role": "user", "content": f"w{i}"}] for i in range(8)]
    used = sample(tokenizer, prompts, 4)
    assert trained_on(tmp_path, tokenizer, prompts, used) == 0
    Spool.write(RunFolder(tmp_path).spool, prompts[:3])
    assert trained_on(tmp_path, tokenizer, prompts, used) == 2
    assert warm_ups(tokenizer, prompts, used) == sample(tokenizer, prompts, 8)[1::2]
    assert warm_ups(tokenizer, prompts[::2], used)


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
        ("--request-rate 0", "--request-rate must be"),
        ("--request-rate 2 --samples 4", "needs 4 different prompts"),
        ("--model-path {earlier}", "Add --draft-model-path"),
        ("-- --speculative-num-steps 3", "sets --speculative-num-steps"),
        ("-- --api-key=secret", "^--api-key would lock"),
        ("-- --admin-api-key secret", "^--admin-api-key would lock"),
        ("--output {earlier}", "holds results.json"),
        ("--output {earlier}/plotted", "holds results.png"),
        ("--output {earlier}/results.json/below", "Cannot make"),
    ],
)
def test_refusals(flags, message, questions, tmp_path, smollm):
    (tmp_path / "results.json").write_text("{}")
    (tmp_path / "plotted").mkdir()
    (tmp_path / "plotted/results.png").write_text("")
    args = f"bench --model-path {smollm} --prompts {questions} --output {tmp_path}/out {flags}"
    with pytest.raises(LiLiCorrError, match=message):
        CliRunner().invoke(app, args.format(earlier=tmp_path).split(), catch_exceptions=False)


def test_the_users_variables_reach_each_server_unless_its_row_sets_them(monkeypatch):
    seen = []

    def launch(_args, env):
        with monkeypatch.context() as server:
            server.setattr(os, "environ", env)
            seen.append((envs.SHORTLIST.get(), envs.HEAD.get(), envs.LOOKUP.get()))
        return nullcontext(Launched("", os.getpid(), lambda: None))

    monkeypatch.setattr(measure, "launched_server", launch)
    state = {"device": "cpu", "dtype": "float32"}
    monkeypatch.setattr(HttpClient, "scheduler_state", lambda _: state)
    for name, value in {"SHORTLIST": "0", "HEAD": "0", "LOOKUP": "1", "API_KEY": "secret"}.items():
        monkeypatch.setenv(f"SGLANG_LILICORR_{name}", value)
    rows = {row.name: row for row in systems.ablation(DEMO_DRAFTER, load_drafter(DEMO_DRAFTER)[0])}
    run = SpeculativeBenchmark(measure.Plan([], [], [], repeats=1, at_once=2), Console())
    run.measure([systems.ours(DEMO_DRAFTER), rows["tree on the lattice"]])
    assert seen == [(False, False, True), (False, None, False)]
    assert run.servers[systems.OURS]["env"]["SGLANG_LILICORR_SHORTLIST"] == "0"
    assert "secret" not in json.dumps(run.servers)


def test_results_appear_together_or_not_at_all(tmp_path):
    figure = Figure()
    caption = figure.text(0, 0, r"$\cannot_be_drawn$")
    with pytest.raises(ValueError, match="cannot"):
        result_files.write(tmp_path, {"results": []}, figure)
    assert list(tmp_path.iterdir()) == []
    caption.remove()
    result_files.write(tmp_path, {"results": []}, figure)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["results.json", "results.png"]
