"""`lilicorr bench`: plain decoding, stock DFLASH and LILICORR side by side; or unmasking rules."""

import math
from argparse import ArgumentParser
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from sglang_lilicorr.bundled import bundled_drafter
from sglang_lilicorr.cli.options import Encoding, PromptField
from sglang_lilicorr.errors import LiLiCorrError

_SLOWEST_RATE = 0.001


def bench(
    context: typer.Context,
    model_path: Annotated[str, typer.Option(help="The target: a model folder or a Hub id.")],
    prompts: Annotated[str, typer.Option(help="As for `train`; Spec-Bench's file too.")],
    output: Annotated[Path, typer.Option(help="A folder for results.json and results.png.")],
    draft_model_path: Annotated[str | None, typer.Option(help="Default: the bundled one.")] = None,
    prompt_field: PromptField = None,
    encoding: Encoding = None,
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
    repeats: Annotated[int, typer.Option(min=1, help="How often each prompt is timed.")] = 3,
    request_rate: Annotated[
        list[float] | None,
        typer.Option(help="Poisson arrivals a second, in place of the default loads. May repeat."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    ablation: Annotated[bool, typer.Option(help="Also measure what each part adds.")] = True,
    stock: Annotated[bool, typer.Option(help="Also measure stock DFLASH.")] = True,
    dllm_algorithm: Annotated[
        list[str] | None,
        typer.Option(help="For a diffusion model: a rule. May repeat. Default: low_confidence."),
    ] = None,
    at_once: Annotated[
        int | None,
        typer.Option(min=1, help="Servers up together, taking turns. Default: 1, or 3 on a CPU."),
    ] = None,
) -> None:
    """Measure tokens a second on your model and prompts. Flags after `--` go to every server."""
    import torch

    from sglang_lilicorr.bench import report, result_files, systems
    from sglang_lilicorr.bench.measure import Run, Workload, turn_size
    from sglang_lilicorr.bench.prompts import read_groups, sample, trained_on, warm_ups
    from sglang_lilicorr.checkpoint.hub import HubModel
    from sglang_lilicorr.checkpoint.load import load_drafter
    from sglang_lilicorr.checkpoint.locate import locate
    from sglang_lilicorr.data import ReadOptions
    from sglang_lilicorr.data.chat import load_tokenizer

    rates, temperatures = sorted({*(request_rate or ())}), sorted({*(temperature or (0.0, 1.0))})
    concurrencies = sorted({*(concurrency or (() if rates else (1, 4, 16)))})
    _check(context.args, temperatures, rates)
    result_files.prepare(output)
    revision = _revision(context.args)
    rules = _rules(model_path, dllm_algorithm, draft_model_path)
    drafter = locate(draft_model_path) if draft_model_path else None
    if drafter is None and not rules:
        drafter = bundled_drafter(model_path, revision)
    if drafter is None and not rules:
        raise LiLiCorrError(f"No drafter is bundled for {model_path}. Add --draft-model-path.")
    config = None if drafter is None or rules else load_drafter(drafter)[0]
    groups = read_groups(prompts, ReadOptions(prompt_field, encoding, print), category or [])
    tokenizer = load_tokenizer(model_path, "--trust-remote-code" in context.args)
    workloads = []
    for group, requests, heat in product(groups, concurrencies, temperatures):
        count = math.ceil(samples / turn_size(requests)) * turn_size(requests)
        ids = sample(tokenizer, groups[group], count)
        workloads.append(Workload(group, requests, heat, ids, max_new_tokens, cut=heat == 0))
    for group, rate, heat in product(groups, rates, temperatures):
        ids = sample(tokenizer, groups[group], samples)
        workloads.append(Workload(group, samples, heat, ids, max_new_tokens, False, rate))

    console = Console(highlight=False, markup=False)
    used = [ids for workload in workloads for ids in workload.prompts]
    given = tokenizer, [one for group in groups.values() for one in group], used
    flags = ["--model-path", HubModel(model_path, revision).loadable(), *context.args]
    at_once = at_once or (1 if torch.cuda.is_available() else 3)
    if drafter is None or config is None:
        from sglang_lilicorr.bench.diffusion import DiffusionRun

        unmasking = DiffusionRun(flags, rules, workloads, repeats)
        unmasking.measure(stock, at_once, warm_ups(*given), console)
        unmasking.report(output, console)
        console.print(f"Saved results.json and results.png in {output}")
        return

    chosen = [
        systems.System(systems.PLAIN),
        *[systems.stock(drafter)] * stock,
        systems.ours(drafter),
    ]
    if ablation and concurrencies:
        chosen += systems.ablation(drafter, config)
    run = Run(flags, workloads, console.print, warm_ups(*given), repeats)
    if count := trained_on(drafter, *given):
        run.warnings.append(f"The drafter's training had {count} of these prompts. Use others.")
        console.print(f"Warning: {run.warnings[-1]}")
    for start in range(0, len(chosen), at_once):
        run.measure(chosen[start : start + at_once])
    report.show(run, console)
    result_files.check_unused(output)  # Another run may have finished meanwhile.
    report.save(run, output)
    console.print(f"Saved results.json and results.png in {output}")


def _rules(model_path: str, named: list[str] | None, drafter: str | None) -> list[str]:
    """None, unless the model is a diffusion model."""
    import dllm_algorithms
    from sglang_lilicorr.checkpoint.load import read_json
    from sglang_lilicorr.checkpoint.target_files import TargetFiles
    from sglang_lilicorr.diffusion.config import FAMILIES

    if not named:
        file = TargetFiles(model_path).find("config.json")
        match file and read_json(file):
            case {"architectures": [str(family), *_]} if family in FAMILIES:
                named = ["low_confidence"]
            case _:
                return []
    if drafter:
        raise LiLiCorrError("A diffusion model takes no drafter. Leave out --draft-model-path.")
    try:
        for name in named:
            dllm_algorithms.create(name)
    except dllm_algorithms.RuleError as error:
        raise LiLiCorrError(str(error)) from None
    return [*dict.fromkeys(named)]


def _revision(server_args: list[str]) -> str | None:
    """The revision of the target that the servers are told to load."""
    parser = ArgumentParser("lilicorr bench --", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    return parser.parse_known_args(server_args)[0].revision


def _check(server_args: list[str], temperatures: list[float], rates: list[float]) -> None:
    if not all(_SLOWEST_RATE <= rate < math.inf for rate in rates):
        raise LiLiCorrError(f"--request-rate must be a finite number from {_SLOWEST_RATE} on.")
    if not all(map(math.isfinite, temperatures)):
        raise LiLiCorrError("--temperature must be a finite number.")
    for flag in server_args:
        name = flag.partition("=")[0]
        if name.startswith(("--speculative-", "--dllm-")) or name == "--port":
            raise LiLiCorrError(f"The benchmark sets {flag} for each server itself. Leave it out.")
        if name in ("--api-key", "--admin-api-key"):
            raise LiLiCorrError(
                f"{name} would lock the benchmark out of its servers. Leave it out."
            )
