"""`lilicorr check` and `bench` on each kind of target. `train` has made their drafters."""

import json

import pytest
from typer.testing import CliRunner

from harness.models.families import FAMILIES
from sglang_lilicorr.cli import app

MATRIX = pytest.mark.matrix


def run(command, folder, flags):
    paths = f"--model-path {folder}/target --draft-model-path {folder}/drafter"
    line = f"{command} {paths} --prompts {folder}/prompts.jsonl {flags}"
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=() if one == "qwen3_5_text" else MATRIX) for one in FAMILIES]
)
def test_check_measures_a_tree_above_the_chain(name, family):
    result = run("check", family(name).folder, "--json --samples 4 --max-new-tokens 32")
    acceptance = json.loads(result.stdout)["acceptance"]
    assert acceptance["widths"][2]["tree"] > acceptance["chain"] > 1


@MATRIX
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text", "nemotron_h", "lfm2", "kimi_linear"])
def test_bench_finds_plain_decodings_answers(name, family, tmp_path):
    flags = f"--output {tmp_path}/out --no-ablation --temperature 0 --samples 2 --concurrency 1 "
    flags += "--no-stock " * (name == "kimi_linear")  # Stock refuses it.
    flags += "--repeats 1 --max-new-tokens 40 -- --dtype float32 --cuda-graph-max-bs-decode 1 "
    flags += "--max-total-tokens 2048 --max-mamba-cache-size 48"
    run("bench", family(name).folder, flags)
    results = json.loads((tmp_path / "out/results.json").read_text())["results"]
    (ours,) = (one for one in results if one["system"] == "LILICORR")
    assert ours["answers_unlike_plain"] == 0
