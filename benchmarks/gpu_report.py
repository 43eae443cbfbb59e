"""For a machine with a GPU: the exactness tests, the kernels and a short benchmark, in one report.

`python -m benchmarks.gpu_report DIR`. Without a GPU it runs what a CPU can, and the report says so.
It exits with 1 if a part fails.
"""

import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from sglang_lilicorr.bench.machine import describe
from sglang_lilicorr.bundled import DEMO_TARGET

ROOT = Path(__file__).parents[1]
QUESTION = "A shop sells {} {} a day for {} dollars each. What does it earn in a week? Explain."
BENCH = "--no-ablation --temperature 0 --samples 4 --concurrency 1 --concurrency 4"


def write_prompts(file: Path) -> Path:
    choices = product((12, 35), ("loaves", "lamps", "books"), (3, 8))
    file.write_text("\n".join(QUESTION.format(*choice) for choice in choices))
    return file


def run_part(title: str, arguments: list[str], report: Path) -> bool:
    print(f"{title} ...", flush=True)
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    verdict = "failed" if done.returncode else "passed"
    lines = [f"$ python -m {' '.join(arguments)}", *done.stdout.splitlines()]
    with report.open("a") as file:
        print(f"\n## {title}: {verdict}\n", *(f"    {x}" for x in lines), sep="\n", file=file)
    print(f"{title}: {verdict}")
    return not done.returncode


def main(
    output: Annotated[Path, typer.Argument(help="A new folder, for report.md and the results.")],
    model_path: Annotated[str, typer.Option(help="The benchmark's target.")] = DEMO_TARGET,
    draft_model_path: Annotated[str | None, typer.Option(help="Default: the bundled one.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="Default: twelve sums.")] = None,
    max_new_tokens: int = 256,
    tests: Annotated[str, typer.Option(help="Only those that match, as for pytest -k.")] = "",
) -> None:
    def from_here(source: str) -> str:
        return str(Path(source).resolve()) if Path(source).exists() else source

    output = output.resolve()
    report, machine = output / "report.md", describe()
    if report.exists():
        raise typer.BadParameter(f"{output} holds an earlier report. Name another folder.")
    output.mkdir(parents=True, exist_ok=True)
    has_gpu = machine["gpu"] != "none"
    title = machine["gpu"] if has_gpu else "a CPU, with no GPU"
    facts = "".join(f"- {name}: {value}\n" for name, value in machine.items())
    report.write_text(f"# sglang-lilicorr on {title}\n\n{facts}")

    bench = ["sglang_lilicorr.cli", "bench", *BENCH.split(), "--output", str(output)]
    bench += ["--prompts", str((prompts or write_prompts(output / "prompts.txt")).resolve())]
    bench += ["--model-path", from_here(model_path), "--max-new-tokens", str(max_new_tokens)]
    bench += ["--draft-model-path", from_here(draft_model_path)] if draft_model_path else []
    parts = {"Exactness": ["pytest", "-v", "-m", "any_device", "-k", tests, "tests/e2e"]}
    if has_gpu:
        parts["Kernels against their twins"] = ["pytest", "-v", "--noconftest", "tests/gpu"]
        parts["Kernel times"] = ["benchmarks.kernels"]
    parts["Speed beside plain and stock"] = bench
    passed = [run_part(title, arguments, report) for title, arguments in parts.items()]
    print(f"Saved {report}")
    raise typer.Exit(not all(passed))


if __name__ == "__main__":
    typer.run(main)
