"""`lilicorr train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sglang_lilicorr.training.settings import DEFAULT_MINUTES, Settings


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


def train(
    model_path: Annotated[str, typer.Option(help="The target: a model folder or a Hub id.")],
    output: Annotated[Path, typer.Option(help="A new folder, or an earlier run's to resume it.")],
    prompts: Annotated[
        list[str] | None,
        _option("Data", "A .jsonl, .json, .csv, .tsv or .txt file, or a data set. May repeat."),
    ] = None,
    prompt_field: Annotated[
        str | None, _option("Data", "The key or column that holds the prompt.")
    ] = None,
    self_written: Annotated[
        float | None,
        _option("Data", "The share of prompts that the target writes: 0 with --prompts, else 1."),
    ] = None,
    max_new_tokens: Annotated[int, _option("Data", "The longest answer.")] = (
        Settings.max_new_tokens
    ),
    temperature: Annotated[float, _option("Data", "Of the answers.")] = Settings.temperature,
    batch_size: Annotated[int, _option("Data", "Answers written at once.")] = Settings.batch_size,
    minutes: Annotated[
        float | None,
        _option("Budget", f"For answers and training. {DEFAULT_MINUTES:g} without --tokens."),
    ] = None,
    tokens: Annotated[int | None, _option("Budget", "Answer tokens to write.")] = None,
    epochs: Annotated[float, _option("Budget", "The most passes over the answers.")] = (
        Settings.epochs
    ),
    init: Annotated[
        str | None, _option("Drafter", "A LiLiCorr or DFlash drafter to start from.")
    ] = None,
    convolutions: Annotated[
        bool, _option("Drafter", "Add in-block convolutions.", "--convolutions")
    ] = False,
    block_size: Annotated[
        int | None, _option("Drafter", "The seed and its slots. By default 8 or 16.")
    ] = None,
    learning_rate: Annotated[
        float | None, _option("Drafter", "The peak. By default it follows the target's width.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of prompts, weights and order.")] = Settings.seed,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code in the target's repository.")
    ] = False,
) -> None:
    """Train a drafter on the target's own answers. Run the same command again to resume."""
    options: dict[str, Any] = locals() | {"prompts": tuple(prompts or ())}
    settings = Settings(**options)

    from sglang_lilicorr.training import run

    run.train(settings)
