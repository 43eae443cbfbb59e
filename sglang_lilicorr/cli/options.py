"""The options that several commands share, and how their values are checked."""

from pathlib import Path
from typing import Annotated

import typer

from sglang_lilicorr import envs
from sglang_lilicorr.bundled import bundled_drafter
from sglang_lilicorr.errors import LiLiCorrError

DEFAULT_RULE = "low_confidence"
"""The unmasking rule for a diffusion model if --dllm-algorithm names none."""

DraftModelPath = Annotated[
    str | None,
    typer.Option(help="The drafter: a folder, a file or a Hub id. Default: the bundled one."),
]
MaxNewTokens = Annotated[int, typer.Option(min=2, help="The most tokens in an answer.")]
PromptField = Annotated[str | None, typer.Option(help="The key or column that holds the prompt.")]
Encoding = Annotated[
    str | None,
    typer.Option(help="The encoding of a prompt file that is not Unicode, such as cp1252."),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code in the target's repository.")
]
ApiKey = Annotated[
    str | None, typer.Option(envvar=envs.API_KEY.name, help="The server's API key, if it has one.")
]
AdminApiKey = Annotated[
    str | None,
    typer.Option(
        envvar=[envs.ADMIN_API_KEY.name, "SGLANG_ADMIN_API_KEY"],
        help="The server's admin API key, if it has one.",
    ),
]


def default_drafter(model_path: str, revision: str | None = None) -> Path:
    """The drafter to use without --draft-model-path. Only the bundled drafter's target has one."""
    drafter = bundled_drafter(model_path, revision)
    if drafter is None:
        raise LiLiCorrError(f"No drafter is bundled for {model_path}. Add --draft-model-path.")
    return drafter


def check_rule(name: str) -> None:
    """Refuse a misspelt --dllm-algorithm at once, and not after a server's slow start."""
    import dllm_algorithms

    try:
        dllm_algorithms.create(name)
    except dllm_algorithms.RuleError as error:
        raise LiLiCorrError(str(error)) from None
