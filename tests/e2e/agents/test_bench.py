"""`lilicorr bench` with its ablation, and its own launcher. Eight servers start cold."""

import json
import random

import pytest
from typer.testing import CliRunner

from harness.models import agent
from sglang_lilicorr.cli import app


@pytest.mark.matrix
def test_each_part_of_the_ablation_is_served_and_exact(models, tmp_path):
    (tmp_path / "prompts.txt").write_text(
        "\n".join(sorted({agent.question(random.Random(seed)) for seed in range(9)}))
    )
    command = (
        f"bench --model-path {models[0]} --draft-model-path {models[1]} --output {tmp_path}/out "
        f"--prompts {tmp_path}/prompts.txt --samples 3 --concurrency 1 --max-new-tokens 40 "
        "--repeats 1 -- --dtype float32 --cuda-graph-max-bs-decode 1 --max-total-tokens 1024"
    )
    CliRunner().invoke(app, command.split(), catch_exceptions=False)
    saved = json.loads((tmp_path / "out/results.json").read_text())
    greedy = {one["system"]: one for one in saved["results"] if one["temperature"] == 0}
    steps = {name: one["whole"]["tokens_a_step"] for name, one in greedy.items()}

    assert len(saved["servers"]) == 8
    assert {one["answers_unlike_plain"] for name, one in greedy.items() if name != "plain"} == {0}
    assert steps["plain"] == 1 < steps["stock DFLASH"] == steps["chain"]
    assert steps["tree on the lattice"] >= steps["chain"]
    assert steps["tree on marginals"] >= steps["DFlash argmax"] > 1
