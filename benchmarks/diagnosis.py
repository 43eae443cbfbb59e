"""Breaks a drafter in each known way, and times `lilicorr check` on it from a cold start."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import typer

from harness.models.faults import faults
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter


def main(drafter: Path, model_path: str = DEMO_TARGET) -> None:
    config, tensors = load_drafter(drafter)
    changes = {"none": {}} | {name: dict([fault]) for name, fault in faults(config).items()}
    check = [sys.executable, "-m", "sglang_lilicorr.cli", "check", "--model-path", model_path]
    for name, change in changes.items():
        with tempfile.TemporaryDirectory() as folder:
            export_drafter(Path(folder), replace(config, **change), tensors)
            start = time.perf_counter()
            done = subprocess.run(
                [*check, "--draft-model-path", folder, "--json"], capture_output=True, check=False
            )
        report = json.loads(done.stdout)
        chains = [report[key] for key in ("acceptance", "acceptance_repaired") if report[key]]
        print(
            f"{name}: exit {done.returncode} after {time.perf_counter() - start:.0f} s, chain",
            " to ".join(f"{one['chain']:.2f}" for one in chains),
            report["faults"],
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
