"""Shows one prompt of a demo and sends it to the demo's server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from sglang_lilicorr.http_client import HttpClient, JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def show_and_send(
    console: Console,
    client: HttpClient,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    **sampling: object,
) -> Iterator[JsonObject]:
    """Return the events of the greedy answer. Each holds all of the answer's tokens so far."""
    console.print(f"\n> {prompt}", style="bold", markup=False)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    return client.stream_generate({"text": text, "sampling_params": {"temperature": 0, **sampling}})
