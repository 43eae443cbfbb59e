"""`lilicorr demo`: the bundled drafter in the real server, with its accepted tokens in colour."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import Console

from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.demo_dllm import show_unmasking
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import HttpClient
from sglang_lilicorr.local_server import running_server

_PROMPTS = (
    "A baker sells 12 loaves a day for 3 dollars each. How much does she earn in 5 days?",
    "Write a Python function that checks whether a number is prime.",
    "Explain in a few sentences why the sky is blue.",
)
_DRAFTED = "green"


@dataclass
class _Totals:
    """Each answer's first token comes from the prefill, and is not counted."""

    tokens: int = 0
    verifies: int = 0
    seconds: float = 0.0


def demo(
    prompts: Annotated[list[str] | None, typer.Argument(help="Your own questions.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 128,
    dllm: Annotated[bool, typer.Option("--dllm", help="Watch a diffusion model unmask.")] = False,
    model_path: Annotated[
        str | None, typer.Option(help="With --dllm: the model. Default: a small one, trained once.")
    ] = None,
    dllm_algorithm: Annotated[
        str | None, typer.Option(help="With --dllm: the rule. Default: low_confidence.")
    ] = None,
) -> None:
    """Serve a small model with the bundled drafter, and watch its drafts being accepted."""
    console = Console(highlight=False, soft_wrap=True)
    if dllm:
        rule = dllm_algorithm or "low_confidence"
        show_unmasking(console, prompts or (), model_path, rule, max_new_tokens)
        return
    if model_path or dllm_algorithm:
        raise LiLiCorrError("--model-path and --dllm-algorithm need --dllm. Add it, or drop them.")
    folder = str(download(DEMO_TARGET))
    console.print(f"Starting SGLang with {DEMO_TARGET}. This takes a minute or two.")
    totals = _Totals()
    with running_server(["--model-path", folder, "--speculative-algorithm", "LILICORR"]) as url:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder)
        console.print(f"Tokens in [{_DRAFTED}]{_DRAFTED}[/] were drafted and accepted.")
        for prompt in prompts or _PROMPTS:
            console.print(f"\n> {prompt}", style="bold", markup=False)
            chat = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
            sampling = {"temperature": 0, "max_new_tokens": max_new_tokens}
            events = HttpClient(url).stream_generate({"text": chat, "sampling_params": sampling})
            _show(console, tokenizer, events, totals)
    if totals.verifies:
        console.print(
            f"\n[bold]{totals.tokens / totals.verifies:.2f}[/] tokens per verify, "
            f"[bold]{totals.tokens / totals.seconds:.1f}[/] tokens a second"
        )


def _show(
    console: Console, tokenizer: Any, events: Iterator[dict[str, Any]], totals: _Totals
) -> None:
    """An event is one step: the accepted drafts, then the one token that the target adds."""
    shown, started = 0, None
    for event in events:
        started = started or time.perf_counter()
        for ids, style in ((event["output_ids"][:-1], _DRAFTED), (event["output_ids"], None)):
            # A character that spans tokens waits for its last one.
            text = tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
            console.print(text[shown:], style=style, end="", markup=False, emoji=False)
            shown = max(shown, len(text))
        if event["meta_info"]["finish_reason"]:
            totals.tokens += len(event["output_ids"]) - 1
            totals.verifies += event["meta_info"].get("spec_verify_ct", 0)
            totals.seconds += time.perf_counter() - started
    console.print()
