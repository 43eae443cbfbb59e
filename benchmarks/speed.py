"""The project's speed targets: plain decoding, stock DFLASH and ours, with default flags.

Random weights leave ours only lookup.
"""

from dataclasses import replace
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
from sglang_lilicorr.cli.bench.prompts import read_groups, sample, warm_ups
from sglang_lilicorr.data.chat import load_tokenizer

CATEGORIES = ["math_reasoning", "mt_bench", "qa"]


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
    drafter: Annotated[Path | None, typer.Option(help="One more drafter.")] = None,
    concurrency: Annotated[list[int] | None, typer.Option(help="Default: 1, 4 and 16.")] = None,
    temperature: Annotated[list[float] | None, typer.Option(help="Default: 0 and 1.")] = None,
    category: Annotated[list[str] | None, typer.Option(help="Default: all three.")] = None,
    waves: Annotated[int, typer.Option(help="A turn's prompts, over its concurrency.")] = 2,
    stock: bool = True,
    random: Annotated[bool, typer.Option(help="Also with random weights.")] = True,
    samples: int = 6,
    repeats: int = 1,
    max_new_tokens: int = 64,
) -> None:
    groups = read_groups(spec_bench, None, category or CATEGORIES)
    tokenizer = load_tokenizer(DEMO_TARGET, trust_remote_code=False)
    workloads = [
        Workload(
            group,
            requests,
            heat,
            sample(tokenizer, prompts, max(samples, turn_size(requests, waves))),
            max_new_tokens,
            cut=False,
            waves=waves,
        )
        for heat in temperature or (0.0, 1.0)
        for requests in concurrency or (1, 4, 16)
        for group, prompts in groups.items()
    ]
    path, plain = bundled_drafter(DEMO_TARGET), systems.System(systems.PLAIN)
    # The two sides of each ratio take neighbouring turns.
    chosen = [*[systems.stock(path)] * stock, systems.ours(path), plain]
    others = {"other drafter": drafter}
    if random:
        others["random weights"] = shuffled(path, output / "random")
    chosen += [replace(systems.ours(x, name), is_greedy=True) for name, x in others.items() if x]
    console = Console(highlight=False, markup=False)
    # The smaller KV pool lets the servers be up together. No request waits for it.
    flags = ["--model-path", DEMO_TARGET, "--max-total-tokens", "16384"]
    used = [ids for workload in workloads for ids in workload.prompts]
    spare = warm_ups(tokenizer, [*sum(zip(*groups.values(), strict=True), ())], used)
    run = Run(flags, workloads, console.print, spare, repeats)
    run.measure(chosen)
    report.save(run, output)
    report.show(run, console)


if __name__ == "__main__":
    typer.run(main)
