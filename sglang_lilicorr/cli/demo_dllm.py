"""`lilicorr demo --dllm`: a diffusion model in the real server, unmasking step by step."""

import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from sglang_lilicorr.cli.download import download
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import HttpClient
from sglang_lilicorr.local_server import running_server

_MASK = "░"


def show_unmasking(
    console: Console, prompts: Sequence[str], model_path: str | None, rule: str, max_new_tokens: int
) -> None:
    from transformers import AutoTokenizer

    import dllm_algorithms
    from sglang_lilicorr.training.small_diffusion.tasks import problems

    try:
        dllm_algorithms.create(rule)  # A misspelt name should not cost the wait.
    except dllm_algorithms.RuleError as error:
        raise LiLiCorrError(str(error)) from None
    model = model_path or str(_small_model(console))
    folder = str(download(model))
    console.print(f"Starting SGLang with {model} and {rule}. This takes a minute or two.")
    tokens, seconds = 0, 0.0
    with running_server(["--model-path", folder, "--dllm-algorithm", rule]) as url:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        before = _report(url)
        console.print(f"Each line is one step. {_MASK} is a mask, and [green]green[/] is new.")
        for prompt in prompts or [problem.prompt for problem in problems(2, random.Random(1))]:
            console.print(f"\n> {prompt}", style="bold", markup=False)
            chat = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
            started, shown = time.perf_counter(), 0
            params = {
                "temperature": 0,
                "max_new_tokens": max_new_tokens,
                "custom_params": {"return_dllm_steps": True},
            }
            for event in HttpClient(url).stream_generate({"text": chat, "sampling_params": params}):
                for line in _lines(tokenizer, event, shown, before["block_size"]):
                    console.print(line)
                shown = len(event["output_ids"])
            tokens, seconds = tokens + shown, seconds + time.perf_counter() - started
        after = _report(url)
    forwards = sum(after["forwards"].values()) - sum(before["forwards"].values())
    guesses, hits = (after[name] - before[name] for name in ("guesses", "hits"))
    console.print(
        f"\nLookahead guessed {guesses} states. {hits} were reached, and cost no forward."
    )
    console.print(
        f"[bold]{tokens / forwards:.2f}[/] tokens a forward, "
        f"[bold]{tokens / seconds:.1f}[/] tokens a second"
    )


def _lines(tokenizer: Any, event: dict[str, Any], shown: int, block: int) -> Iterator[Text]:
    """For each step of each new block: the end of the text so far, and the block after the step."""
    ids, info = event["output_ids"], event["meta_info"]
    while shown < len(ids):
        end = min(shown + block - (info["prompt_tokens"] + shown) % block, len(ids))
        steps = info["dllm_steps"][shown:end]
        for now in range(1, max(steps) + 1):
            line = Text(_one_line(tokenizer.decode(ids[:shown]))[-40:], style="dim")
            for token, step in zip(ids[shown:end], steps, strict=True):
                text = _MASK if step > now else _one_line(tokenizer.decode([token]))
                line.append(text, style="not dim green" if step == now else "not dim")
            yield line
        shown = end


def _one_line(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _report(url: str) -> dict[str, Any]:
    return HttpClient(url).scheduler_state()["lilicorr"]


def _small_model(console: Console) -> Path:
    from sglang_lilicorr.training.small_diffusion.train import train_small_model

    cache = Path(os.getenv("SGLANG_CACHE_DIR", "~/.cache/sglang")).expanduser()
    folder = cache / "lilicorr" / "small-diffusion"
    if not (folder / "model.safetensors").exists():
        console.print(f"Training a model that sorts and adds, once, into {folder}.", markup=False)
        train_small_model(folder)
    return folder
