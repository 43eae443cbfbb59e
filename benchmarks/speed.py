"""The project's speed targets: plain decoding, stock DFLASH and ours, with default flags.

Beside the bundled drafter, ours also runs with random weights, which leave it only lookup.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from sglang_lilicorr.bundled import DEMO_TARGET, bundled_drafter
from sglang_lilicorr.checkpoint.export import export_drafter
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli.bench import report, systems
from sglang_lilicorr.cli.bench.measure import Run, Workload, turn_size
from sglang_lilicorr.cli.bench.prompts import load_tokenizer, read_groups, sample


def shuffled(drafter: Path, folder: Path) -> Path:
    """The drafter with the values of each tensor in random order."""
    config, tensors = load_drafter(drafter)
    torch.manual_seed(0)
    random = {
        name: t.flatten()[torch.randperm(t.numel())].view(t.shape) for name, t in tensors.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    export_drafter(folder, config, random)
    return folder


def main(
    spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")],
    output: Path,
    drafter: Annotated[Path | None, typer.Option(help="Default: the bundled one.")] = None,
    concurrency: Annotated[list[int] | None, typer.Option(help="Default: 1 and 16.")] = None,
    samples: int = 6,
    max_new_tokens: int = 160,
) -> None:
    groups = read_groups(spec_bench, None, ["math_reasoning", "mt_bench"])
    tokenizer = load_tokenizer(DEMO_TARGET, trust_remote_code=False)
    workloads = [
        Workload(
            group,
            requests,
            0.0,
            sample(tokenizer, prompts, max(samples, turn_size(requests))),
            max_new_tokens,
            cut=False,
        )
        for requests in concurrency or (1, 16)
        for group, prompts in groups.items()
    ]
    path = drafter or bundled_drafter(DEMO_TARGET)
    # The two sides of each ratio take neighbouring turns.
    chosen = [systems.stock(path), systems.ours(path), systems.System(systems.PLAIN)]
    if drafter is None:
        chosen.append(systems.ours(shuffled(path, output / "random"), "random weights"))
    console = Console(highlight=False, markup=False, width=130)
    # The smaller KV pool lets the servers be up together. No request waits for it.
    flags = ["--model-path", DEMO_TARGET, "--max-total-tokens", "16384"]
    run = Run(flags, workloads, console.print)
    run.measure(chosen)
    report.save(run, output)
    report.show(run, console)


if __name__ == "__main__":
    typer.run(main)
