"""Declares the options of `lilicorr train`, and starts a local run or one through a server."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo

from sglang_lilicorr.cli.options import AdminApiKey, ApiKey, Encoding, PromptField, TrustRemoteCode
from sglang_lilicorr.training.online.client import Client
from sglang_lilicorr.training.report import Report
from sglang_lilicorr.training.settings import DEFAULT_MINUTES, Settings

NOT_WORTH_SERVING = 3
"""The exit status of a run that has ended well, but whose drafter would not pay for itself."""


def _option(panel: str, text: str, *names: str) -> OptionInfo:
    return typer.Option(*names, help=text, rich_help_panel=panel)


def train(
    output: Annotated[Path, typer.Option(help="A new folder, or an earlier run's to resume it.")],
    model_path: Annotated[
        str | None, typer.Option(help="The target: a model folder or a Hub id.")
    ] = None,
    server: Annotated[
        str | None, typer.Option(help="The URL of a server that records, to write the answers.")
    ] = None,
    api_key: ApiKey = None,
    admin_api_key: AdminApiKey = None,
    prompts: Annotated[
        list[str] | None,
        _option("Data", "JSON, CSV, Parquet, text, a request log or a data set. May repeat."),
    ] = None,
    prompt_field: PromptField = None,
    encoding: Encoding = None,
    self_written: Annotated[
        float | None,
        _option("Data", "The share of prompts that the target writes: 0 with --prompts, else 1."),
    ] = None,
    given_answers: Annotated[
        float,
        _option("Data", "The share of the answers in --prompts to use. The target writes others."),
    ] = Settings.given_answers,
    max_new_tokens: Annotated[int, _option("Data", "The longest answer.")] = (
        Settings.max_new_tokens
    ),
    temperature: Annotated[
        float, _option("Data", "The temperature at which answers are written.")
    ] = Settings.temperature,
    batch_size: Annotated[
        int, _option("Data", "How many answers are written at once.")
    ] = Settings.batch_size,
    minutes: Annotated[
        float | None,
        _option("Budget", f"The time for both stages. Without --tokens, {DEFAULT_MINUTES:g}."),
    ] = None,
    tokens: Annotated[int | None, _option("Budget", "How many answer tokens to write.")] = None,
    epochs: Annotated[float, _option("Budget", "The most passes over the answers.")] = (
        Settings.epochs
    ),
    dry_run: Annotated[
        bool, _option("Budget", "Say what the budget would buy, and stop.", "--dry-run")
    ] = False,
    init: Annotated[
        str | None, _option("Drafter", "A LiLiCorr or DFlash drafter to start from.")
    ] = None,
    head_only: Annotated[
        bool, _option("Drafter", "Train only the head, over --init's backbone.", "--head-only")
    ] = False,
    convolutions: Annotated[
        bool, _option("Drafter", "Add in-block convolutions.", "--convolutions")
    ] = False,
    block_size: Annotated[
        int | None,
        _option("Drafter", "The bonus token plus the drafted slots. By default 8 or 16."),
    ] = None,
    learning_rate: Annotated[
        float | None, _option("Drafter", "The peak rate. By default it follows the target's width.")
    ] = None,
    seed: Annotated[
        int, typer.Option(help="Seeds the prompts, the weights and the order.")
    ] = Settings.seed,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Train a drafter on the target's own answers. Run the same command again to resume."""
    # Every option but the two keys is a field of `Settings`.
    options = dict(locals())
    options["prompts"] = tuple(prompts or ())
    del options["api_key"], options["admin_api_key"]
    settings = Settings(**options)
    is_first_process = os.getenv("RANK", "0") == "0"  # torchrun sets RANK.
    with Report(quiet=not is_first_process).talking() as report:
        if server is None:
            from sglang_lilicorr.training import run

            outcome = run.train(settings, report)
        else:
            client = Client(server, api_key, admin_api_key)
            client.server_info().check_is_recording()  # This fails before the slow imports.

            from sglang_lilicorr.training.online.run import train

            outcome = train(settings, client, report)
    if outcome and outcome.objection:
        raise typer.Exit(NOT_WORTH_SERVING)
