"""`lilicorr bench`: plain decoding, stock DFLASH and LILICORR, side by side."""

import math
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from sglang_lilicorr.bundled import bundled_drafter
from sglang_lilicorr.errors import LiLiCorrError


def bench(
    context: typer.Context,
    model_path: Annotated[str, typer.Option(help="The target: a model folder or a Hub id.")],
    prompts: Annotated[str, typer.Option(help="As for `train`; Spec-Bench's file too.")],
    output: Annotated[Path, typer.Option(help="A folder for results.json and results.png.")],
    draft_model_path: Annotated[str | None, typer.Option(help="Default: the bundled one.")] = None,
    prompt_field: Annotated[str | None, typer.Option(help="The prompt's key or column.")] = None,
    category: Annotated[
        list[str] | None,
        typer.Option(help="Measure this `category` alone; mt_bench is its eight. May repeat."),
    ] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, help="May repeat. Default: 1, 4 and 16.")
    ] = None,
    temperature: Annotated[
        list[float] | None, typer.Option(min=0, help="May repeat. Default: 0 and 1.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="The fewest prompts for a figure.")] = 8,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    ablation: Annotated[bool, typer.Option(help="Also measure what each part adds.")] = True,
    stock: Annotated[bool, typer.Option(help="Also measure stock DFLASH.")] = True,
    at_once: Annotated[
        int | None,
        typer.Option(min=1, help="Servers up together, taking turns. Default: 1, or 3 on a CPU."),
    ] = None,
) -> None:
    """Measure tokens a second on your model and prompts. Flags after `--` go to every server."""
    import torch

    from sglang_lilicorr.checkpoint.load import load_drafter
    from sglang_lilicorr.checkpoint.locate import locate
    from sglang_lilicorr.cli.bench import report, systems
    from sglang_lilicorr.cli.bench.measure import Run, Workload, turn_size
    from sglang_lilicorr.cli.bench.prompts import load_tokenizer, read_groups, sample

    concurrencies, temperatures = sorted({*(concurrency or (1, 4, 16))}), temperature or [0.0, 1.0]
    _check(context.args, temperatures, output)
    drafter = locate(draft_model_path) if draft_model_path else bundled_drafter(model_path)
    if drafter is None:
        raise LiLiCorrError(f"No drafter is bundled for {model_path}. Add --draft-model-path.")
    config = load_drafter(drafter)[0]
    groups = read_groups(prompts, prompt_field, category or [])
    tokenizer = load_tokenizer(model_path, "--trust-remote-code" in context.args)
    workloads = []
    for group, requests, heat in product(groups, concurrencies, sorted({*temperatures})):
        count = math.ceil(samples / turn_size(requests)) * turn_size(requests)
        ids = sample(tokenizer, groups[group], count)
        workloads.append(Workload(group, requests, heat, ids, max_new_tokens, cut=heat == 0))

    chosen = [
        systems.System(systems.PLAIN),
        *[systems.stock(drafter)] * stock,
        systems.ours(drafter),
    ]
    if ablation:
        parts = systems.ablation(drafter, config)
        chosen += [part for part in parts if any(temperatures) or not part.needs_sampling]
    console = Console(highlight=False, markup=False)
    run = Run(["--model-path", model_path, *context.args], workloads, console.print)
    at_once = at_once or (1 if torch.cuda.is_available() else 3)
    for start in range(0, len(chosen), at_once):
        run.measure(chosen[start : start + at_once])
        report.save(run, output)
    report.show(run, console)
    console.print(f"Saved results.json and results.png in {output}")


def _check(server_args: list[str], temperatures: list[float], output: Path) -> None:
    if not all(map(math.isfinite, temperatures)):
        raise LiLiCorrError("--temperature must be a finite number.")
    for flag in server_args:
        if flag.startswith(("--speculative-", "--dllm-")) or flag.partition("=")[0] == "--port":
            raise LiLiCorrError(f"The benchmark sets {flag} for each server itself. Leave it out.")
    if (output / "results.json").exists():
        raise LiLiCorrError(f"{output} holds an earlier run's results. Name another --output.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LiLiCorrError(f"Cannot make {output} ({error.strerror}). Name another.") from None
