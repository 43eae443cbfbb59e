"""The demo from a cold start, with a rule from a separately installed package."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.servers.server import ROOT


@pytest.mark.slow
@pytest.mark.matrix
def test_the_demo_unmasks_with_a_third_partys_rule(small_model, tmp_path):
    source = shutil.copytree(ROOT / "examples/left_to_right", tmp_path / "source")
    install = [
        "install",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = ["demo", "--dllm", "--model-path", small_model, "--dllm-algorithm", "left_to_right"]
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "sglang_lilicorr.cli", *command, "--max-new-tokens", "12"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    answers = [part.split("\n\n")[0].splitlines()[1:] for part in result.stdout.split("\n> ")[1:]]
    assert [len(lines[-1]) for lines in answers] == [12, 12]
    lines = [line for lines in answers for line in lines]
    assert any(line.endswith("░░░") for line in lines)
    assert all(re.fullmatch(r"[a-z0-9]+░*", line) for line in lines)  # From left to right.
    hits = int(re.search(r"(\d+) were reached", result.stdout)[1])
    assert hits > 0 and f"{24 / (len(lines) - hits):.2f} tokens a forward" in result.stdout
