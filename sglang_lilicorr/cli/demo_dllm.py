"""`lilicorr demo --dllm` serves a diffusion model in SGLang, and shows each step of unmasking."""

from __future__ import annotations

import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from sglang_lilicorr.cli.demo_prompt import show_and_send
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.cli.options import check_rule
from sglang_lilicorr.http_client import HttpClient, JsonObject
from sglang_lilicorr.local_server import running_server

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MASK = "░"
_CONTEXT_CHARACTERS = 40
"""This much of the earlier text is shown before the block."""


def show_unmasking(
    console: Console, prompts: Sequence[str], model_path: str | None, rule: str, max_new_tokens: int
) -> None:
    """Answer the prompts under this rule, and print one line for each step."""
    from transformers import AutoTokenizer

    from sglang_lilicorr.training.small_diffusion.tasks import problems

    check_rule(rule)
    model = model_path or str(_small_model(console))
    folder = str(download(model))
    prompts = prompts or [problem.prompt for problem in problems(2, random.Random(1))]
    console.print(f"Starting SGLang with {model} and {rule}. This takes a minute or two.")
    tokens = 0
    seconds = 0.0
    with running_server(["--model-path", folder, "--dllm-algorithm", rule]) as url:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        client = HttpClient(url)
        before = client.scheduler_state()["lilicorr"]
        console.print(f"Each line is one step. {_MASK} is a mask, and [green]green[/] is new.")
        for prompt in prompts:
            events = show_and_send(
                console,
                client,
                tokenizer,
                prompt,
                max_new_tokens=max_new_tokens,
                custom_params={"return_dllm_steps": True},
            )
            started = time.perf_counter()
            tokens += _show_answer(console, tokenizer, events, before["block_size"])
            seconds += time.perf_counter() - started
        after = client.scheduler_state()["lilicorr"]

    forwards = sum(after["forwards"].values()) - sum(before["forwards"].values())
    guesses = after["guesses"] - before["guesses"]
    hits = after["hits"] - before["hits"]
    console.print(
        f"\nLookahead guessed {guesses} states. {hits} were reached, and cost no forward."
    )
    console.print(
        f"[bold]{tokens / forwards:.2f}[/] tokens a forward, "
        f"[bold]{tokens / seconds:.1f}[/] tokens a second"
    )


def _show_answer(
    console: Console,
    tokenizer: PreTrainedTokenizerBase,
    events: Iterator[JsonObject],
    block_size: int,
) -> int:
    """Print the steps of each block as it arrives, and return the answer's length in tokens."""
    shown = 0
    for event in events:
        tokens = event["output_ids"]
        meta_info = event["meta_info"]
        while shown < len(tokens):
            # Blocks are counted from the start of the prompt, so the answer's first may be short.
            rest_of_block = block_size - (meta_info["prompt_tokens"] + shown) % block_size
            end = min(shown + rest_of_block, len(tokens))
            steps = meta_info["dllm_steps"][shown:end]
            for line in _lines_of_block(tokenizer, tokens[:shown], tokens[shown:end], steps):
                console.print(line)
            shown = end
    return shown


def _lines_of_block(
    tokenizer: PreTrainedTokenizerBase, earlier: list[int], block: list[int], steps: list[int]
) -> Iterator[Text]:
    """The block as it stood after each step. `steps` says at which one each token was unmasked."""
    context = _escape_line_breaks(tokenizer.decode(earlier))[-_CONTEXT_CHARACTERS:]
    for current_step in range(1, max(steps) + 1):
        line = Text(context, style="dim")
        for token, step in zip(block, steps, strict=True):
            text = _MASK if step > current_step else _escape_line_breaks(tokenizer.decode([token]))
            line.append(text, style="not dim green" if step == current_step else "not dim")
        yield line


def _escape_line_breaks(text: str) -> str:
    """Write the text as JSON does, without the quotes around it, so that it takes one line."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _small_model(console: Console) -> Path:
    """The folder of the default model, which is trained on first use."""
    from sglang_lilicorr.training.small_diffusion.train import train_small_model

    cache = Path(os.getenv("SGLANG_CACHE_DIR", "~/.cache/sglang")).expanduser()
    folder = cache / "lilicorr" / "small-diffusion"
    if not (folder / "model.safetensors").exists():
        console.print(f"Training a model that sorts and adds, once, into {folder}.", markup=False)
        train_small_model(folder)
    return folder
