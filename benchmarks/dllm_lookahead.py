"""The forwards that three guesses save, in the real server, one request at a time."""

import random
import tempfile
from contextlib import closing
from pathlib import Path

import typer

from harness.oracles.diffusion import ask, forwards, steps
from harness.servers.server import Folders, Zygote, logprobs, tokens
from sglang_lilicorr.training.small_diffusion.tasks import problems

RULES = ("top_k", "low_confidence")


def measure(server, rule, prompts):
    before, extra = sum(forwards(server).values()), {"return_logprob": True}
    answers = [ask(server, prompt, 16, extra, {"dllm_algorithm": rule}) for prompt in prompts]
    return sum(forwards(server).values()) - before, answers


def main(models: list[Path], samples: int = 24) -> None:
    prompts = [problem.prompt_ids for problem in problems(samples, random.Random(1))]
    with tempfile.TemporaryDirectory() as scratch, closing(Zygote(Folders(scratch))) as zygote:
        for model in models:
            found = []
            for guesses in (0, 3):
                (file := Path(scratch, "rule.yaml")).write_text(f"lookahead: {guesses}")
                flags = (
                    "--dllm-algorithm top_k --disable-decode-cuda-graph --dllm-algorithm-config",
                    file,
                )
                with zygote.serve("--model-path", model, "--dtype float32", *flags) as server:
                    found.append([measure(server, rule, prompts) for rule in RULES])
            for rule, (plain, wanted), (spent, answers) in zip(RULES, *found, strict=True):
                is_same = [(tokens(x), [*map(steps, x)]) for x in (answers, wanted)]
                pairs = (
                    zip(*map(logprobs, x), strict=True) for x in zip(answers, wanted, strict=True)
                )
                error = max(abs(a - b) for one in pairs for a, b in one)
                print(
                    f"{model}, {rule}: {plain} and {spent} forwards, {plain / spent:.2f}x; same "
                    f"tokens and steps: {is_same[0] == is_same[1]}; logprobs within {error:.0e}",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
