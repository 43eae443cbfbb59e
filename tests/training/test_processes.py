"""The real command: killed and resumed, and shared between two processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.run import train
from sglang_lilicorr.training.state import load_state
from tests.training.tiny import quick_settings

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a run on the CPU"),
]


def command(settings):
    names = ("model_path", "output", "tokens", "epochs", "max_new_tokens", "batch_size")
    options = [f"--{name.replace('_', '-')}={getattr(settings, name)}" for name in names]
    return ["-m", "sglang_lilicorr.cli", "train", *options]


def test_a_killed_run_resumes_to_the_same_weights(tiny_path, tmp_path):
    settings = quick_settings(tiny_path, tmp_path / "killed", tokens=1500, epochs=8.0)
    state, deadline = RunFolder(settings.output).state, time.monotonic() + 600
    with subprocess.Popen([sys.executable, *command(settings)], env=ENVIRONMENT) as process:
        while not state.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    interrupted = load_state(state)[0]

    resumed = train(settings).history
    whole = train(replace(settings, output=tmp_path / "whole")).history

    assert 0 < interrupted.steps < resumed.steps
    assert resumed.seconds > interrupted.seconds
    assert resumed.losses == whole.losses
    weights = [load_drafter(tmp_path / name)[1] for name in ("killed", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.matrix
def test_two_processes_train_like_one(tiny_path, tmp_path):
    settings = quick_settings(tiny_path, tmp_path / "two", tokens=4000, epochs=2.0)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launcher, *command(settings)],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert "worth serving" in done.stdout, done.stderr
    assert (done.returncode == 0) == ("is worth serving" in done.stdout)
    assert done.stdout.count("Wrote ") == 1
    folder = RunFolder(settings.output)
    assert {int(path.name[:6]) % 2 for path in folder.shards.iterdir()} == {0, 1}
    two, weights, optimizer = load_state(folder.state)
    assert len(optimizer) == len(weights) - 1  # All but the scale of the taps.

    # One process, on the same answers, takes the same samples in each step.
    shutil.copytree(settings.output, tmp_path / "one")
    RunFolder(tmp_path / "one").state.unlink()
    one = train(replace(settings, output=tmp_path / "one", tokens=1)).history
    assert two.losses == pytest.approx(one.losses, rel=2e-3)
    assert two.losses[-1] < 0.97 * two.losses[0]
    # And it can go on from the state that two left.
    assert train(replace(settings, epochs=2.5)).history.steps > two.steps
