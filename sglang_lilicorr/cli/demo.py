"""`lilicorr demo` serves the bundled drafter in SGLang, and colours the accepted tokens."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.demo_dllm import show_unmasking
from sglang_lilicorr.cli.demo_prompt import show_and_send
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.cli.options import DEFAULT_RULE, MaxNewTokens
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import HttpClient, JsonObject
from sglang_lilicorr.local_server import running_server

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROMPTS = (
    "A baker sells 12 loaves a day for 3 dollars each. How much does she earn in 5 days?",
    "Write a Python function that checks whether a number is prime.",
    "Explain in a few sentences why the sky is blue.",
)
_ACCEPTED_STYLE = "green"


@dataclass
class _Totals:
    """Sums over the answers. Each one's first token comes from the prefill, and is not counted."""

    tokens: int = 0
    verifies: int = 0
    seconds: float = 0.0


def demo(
    prompts: Annotated[list[str] | None, typer.Argument(help="Your own questions.")] = None,
    max_new_tokens: MaxNewTokens = 128,
    dllm: Annotated[bool, typer.Option("--dllm", help="Watch a diffusion model unmask.")] = False,
    model_path: Annotated[
        str | None, typer.Option(help="With --dllm: the model. Default: a small one, trained once.")
    ] = None,
    dllm_algorithm: Annotated[
        str | None, typer.Option(help=f"With --dllm: the unmasking rule. Default: {DEFAULT_RULE}.")
    ] = None,
) -> None:
    """Serve a small model with the bundled drafter, and watch its drafts being accepted."""
    console = Console(highlight=False, soft_wrap=True)
    if dllm:
        rule = dllm_algorithm or DEFAULT_RULE
        show_unmasking(console, prompts or (), model_path, rule, max_new_tokens)
    elif model_path or dllm_algorithm:
        raise LiLiCorrError("--model-path and --dllm-algorithm need --dllm. Add it, or drop them.")
    else:
        _show_drafting(console, prompts or _PROMPTS, max_new_tokens)


def _show_drafting(console: Console, prompts: Sequence[str], max_new_tokens: int) -> None:
    folder = str(download(DEMO_TARGET))
    console.print(f"Starting SGLang with {DEMO_TARGET}. This takes a minute or two.")
    totals = _Totals()
    with running_server(["--model-path", folder, "--speculative-algorithm", "LILICORR"]) as url:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder)
        client = HttpClient(url)
        console.print(f"Tokens in [{_ACCEPTED_STYLE}]green[/] were drafted and accepted.")
        for prompt in prompts:
            events = show_and_send(
                console, client, tokenizer, prompt, max_new_tokens=max_new_tokens
            )
            _show_answer(console, tokenizer, events, totals)
    if totals.verifies:
        console.print(
            f"\n[bold]{totals.tokens / totals.verifies:.2f}[/] tokens per verify, "
            f"[bold]{totals.tokens / totals.seconds:.1f}[/] tokens a second"
        )


def _show_answer(
    console: Console,
    tokenizer: "PreTrainedTokenizerBase",
    events: Iterator[JsonObject],
    totals: _Totals,
) -> None:
    """Each event adds one step's tokens: the accepted drafts, and then one of the target's own."""
    characters_shown = 0
    first_event_time = None
    for event in events:
        first_event_time = first_event_time or time.perf_counter()
        tokens = event["output_ids"]
        # What is new up to the last token is printed in green, and then the last token plainly.
        for tokens_to_show, style in ((tokens[:-1], _ACCEPTED_STYLE), (tokens, None)):
            # A character that spans several tokens decodes as U+FFFD until its last one has come.
            text = tokenizer.decode(tokens_to_show, skip_special_tokens=True).rstrip("\ufffd")
            console.print(text[characters_shown:], style=style, end="", markup=False, emoji=False)
            characters_shown = max(characters_shown, len(text))
        if event["meta_info"]["finish_reason"]:
            totals.tokens += len(tokens) - 1
            totals.verifies += event["meta_info"].get("spec_verify_ct", 0)
            totals.seconds += time.perf_counter() - first_event_time
    console.print()
