"""Options that several commands share."""

from typing import Annotated

import typer

from sglang_lilicorr import envs

PromptField = Annotated[str | None, typer.Option(help="The key or column that holds the prompt.")]
Encoding = Annotated[str | None, typer.Option(help="Of a prompt file that is not Unicode: cp1252.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code in the target's repository.")
]
ApiKey = Annotated[
    str | None, typer.Option(envvar=envs.API_KEY.name, help="The server's, if it has one.")
]
AdminApiKey = Annotated[
    str | None,
    typer.Option(
        envvar=[envs.ADMIN_API_KEY.name, "SGLANG_ADMIN_API_KEY"],
        help="The server's, if it has one.",
    ),
]
