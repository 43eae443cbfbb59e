"""`lilicorr check`."""

import json
import sys
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from sglang_lilicorr.bundled import bundled_drafter
from sglang_lilicorr.cli.options import Encoding, PromptField, TrustRemoteCode
from sglang_lilicorr.errors import LiLiCorrError


def check(
    model_path: Annotated[str, typer.Option(help="The target: a folder, a GGUF file or a Hub id.")],
    draft_model_path: Annotated[str | None, typer.Option(help="Default: the bundled one.")] = None,
    prompts: Annotated[str | None, typer.Option(help="Your own, as for `train`.")] = None,
    prompt_field: PromptField = None,
    encoding: Encoding = None,
    compare: Annotated[
        str | None, typer.Option(help="A second drafter, to measure on the same answers.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="The first so many prompts are used.")] = 8,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 64,
    write_repaired: Annotated[
        Path | None, typer.Option(help="A new folder for the drafter with its repairs.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure a drafter without a server, and find out why its acceptance is low.

    Exits with 1 after a fault in acceptance, and with 2 if the files cannot be used.
    """
    from sglang_lilicorr.checkpoint.export import check_unused
    from sglang_lilicorr.checkpoint.load import load_drafter

    try:
        if (source := draft_model_path or bundled_drafter(model_path)) is None:
            raise LiLiCorrError(f"No drafter is bundled for {model_path}. Add --draft-model-path.")
        if write_repaired:
            check_unused(write_repaired)
        config, tensors = load_drafter(source)
        second = load_drafter(compare) if compare else None

        from sglang_lilicorr.diagnosis import check as steps  # Slow, so after the drafter's errors.

        asked = _read_prompts(prompts, prompt_field, encoding, samples)
        fitted = steps.check_statically(model_path, config, tensors, trust_remote_code)
        other = second and steps.check_statically(model_path, *second, trust_remote_code)
        target = steps.load_target(model_path, trust_remote_code)
        report = steps.check_acceptance(fitted, target, asked, max_new_tokens, other)
        report["written"] = str(write_repaired) if write_repaired and report["repairs"] else None
        if write_repaired and report["repairs"]:
            steps.write_repaired(write_repaired, config, tensors, report)
    except LiLiCorrError as error:
        if as_json:
            print(json.dumps({"faults": [str(error)]}))
        raise
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, Console(highlight=False, markup=False))
    raise typer.Exit(bool(report["faults"]))


def _read_prompts(
    source: str | None, field: str | None, encoding: str | None, count: int
) -> list[Any]:
    from sglang_lilicorr.data import ReadOptions, read_prompts
    from sglang_lilicorr.diagnosis.texts import QUESTIONS

    if source is not None:
        reading = ReadOptions(field, encoding, partial(print, file=sys.stderr))
        with closing(read_prompts(source, reading)) as prompts:
            return list(islice(prompts, count))
    if field is not None or encoding is not None:
        raise LiLiCorrError(
            "--prompt-field and --encoding are for your own prompts. Add --prompts."
        )
    return [[{"role": "user", "content": question}] for question in QUESTIONS[:count]]


def _show(report: dict[str, Any], console: Console) -> None:
    now, after = report["acceptance"], report["acceptance_repaired"]
    console.print(
        "A {kind} drafter, on {tokens} greedy tokens of {prompts} answers.\n".format(**report)
    )
    slots = Table("slot", "best is right", "any is right", "chain gets here", box=None)
    for number, slot in enumerate(now["slots"], 1):
        slots.add_row(str(number), *(f"{share:.0%}" for share in slot.values()))
    gains = Table("tokens per verify", "drafter alone", "with lookup", box=None)
    rows = {"": now, "repaired: ": after, "compared: ": report["acceptance_compared"]}
    for label, measured in ((label, one) for label, one in rows.items() if one):
        gains.add_row(f"{label}chain", f"{measured['chain']:.2f}", "")
        for one in measured["widths"]:
            figures = f"{one['tree']:.2f}", f"{one['with_lookup']:.2f}"
            gains.add_row(f"{label}tree of {one['width']}", *figures)
    console.print(slots, "", gains, "")
    console.print("Tokens per verify is the most speed-up that a width can give.\n")
    if other := report["acceptance_compared"]:
        ratio = other["widths"][1]["tree"] / now["widths"][1]["tree"]
        console.print(f"In a tree of 8, the compared drafter accepts {ratio:.2f} times as much.\n")
    for line in [f"Fault: {fault}" for fault in report["faults"]] or ["No fault was found."]:
        console.print(line, soft_wrap=True)
    if report["written"]:
        console.print(f"Wrote the repaired drafter to {report['written']}", soft_wrap=True)
    elif report["repairs"]:
        console.print("--write-repaired FOLDER writes a repaired copy.")
