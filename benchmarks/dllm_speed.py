"""low_confidence against stock's LowConfidence on the small model: same prompts, same tokens.

The three servers are up throughout and take turns, each on an empty prefix cache. A ratio is the
median over the rounds.
"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import typer

from sglang_lilicorr.http_client import local_session
from sglang_lilicorr.local_server import running_server
from sglang_lilicorr.training.small_diffusion.tasks import problems

NEW_TOKENS = 16


def answers(url: str, prompts: list[list[int]], concurrency: int, length: int) -> list[list[int]]:
    sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}

    def answer(ids: list[int]) -> list[int]:
        body = {"input_ids": ids, "sampling_params": sampling}
        return local_session().post(f"{url}/generate", json=body).json()["output_ids"]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(answer, prompts))


def timed(url: str, prompts: list[list[int]], concurrency: int, cached: bool) -> tuple[float, list]:
    local_session().post(f"{url}/flush_cache?timeout=60").raise_for_status()
    if cached:  # The prompts fill whole blocks, so none of them is run again.
        answers(url, prompts, concurrency, 1)
    started = time.perf_counter()
    outputs = answers(url, prompts, concurrency, NEW_TOKENS)
    return len(prompts) * NEW_TOKENS / (time.perf_counter() - started), outputs


def main(model_path: str, rounds: int = 5) -> None:
    prompts = [problem.prompt_ids for problem in problems(96, random.Random(1))]
    settings = {
        "one at a time": (prompts[:24], 1, False),
        "one at a time, decoding alone": (prompts[:24], 1, True),
        "sixteen at a time": (prompts, 16, False),
    }
    args = ["--model-path", model_path, "--dtype", "float32", "--max-running-requests", "16"]
    with ExitStack() as stack:
        without = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rule.yaml")
        without.write_text("lookahead: 0")
        ours = ["low_confidence"]
        urls = [
            stack.enter_context(running_server([*args, "--dllm-algorithm", *own]))
            for own in (["LowConfidence"], ours, [*ours, "--dllm-algorithm-config", str(without)])
        ]
        for url in urls:
            answers(url, prompts[:16], 16, NEW_TOKENS)
        for name, setting in settings.items():
            runs = []
            for number in range(rounds):
                turns = {url: timed(url, *setting) for url in urls[:: (-1) ** number]}
                runs.append([turns[url] for url in urls])
            speeds = (f"{median(run[side][0] for run in runs):.0f}" for side in range(3))
            print(f"{name}: stock, ours and ours without lookahead:", *speeds, "tokens a second")
            for side, rival in ((0, "stock"), (2, "no lookahead")):
                ratios = sorted(run[1][0] / run[side][0] for run in runs)
                differ = sum(sum(map(list.__ne__, run[1][1], run[side][1])) for run in runs)
                print(
                    f"  over {rival}: {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
                    f"{differ} answers differ",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
