"""Tokens per verify on Spec-Bench, greedy and in float32, from the real server's own counts."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.http_client import local_session
from sglang_lilicorr.local_server import running_server

TREE = ["--speculative-num-draft-tokens", "16"]
SHAPES = {
    "chain": (["--speculative-eagle-topk", "1"], "0"),
    "tree": (TREE, "0"),
    "lookup": (TREE, "1"),
}
CONCURRENCY = 8  # A request takes the same rounds in any batch.


def answer(url: str, ids: list[int], max_new_tokens: int) -> dict:
    sampling = {"temperature": 0, "max_new_tokens": max_new_tokens}
    response = local_session().post(
        f"{url}/generate", json={"input_ids": ids, "sampling_params": sampling}
    )
    response.raise_for_status()
    return response.json()


def main(
    spec_bench: Annotated[Path, typer.Argument(help="Spec-Bench's question.jsonl.")],
    draft_model_path: Annotated[str | None, typer.Option(help="Default: the bundled one.")] = None,
    model_path: str = DEMO_TARGET,
    every: Annotated[int, typer.Option(min=1, help="Take every n-th prompt of a group.")] = 2,
    max_new_tokens: int = 160,
    only: Annotated[str | None, typer.Option(help="chain, tree or lookup.")] = None,
) -> None:
    tokenizer = load_tokenizer(model_path, trust_remote_code=False)
    groups = read_groups(str(spec_bench), None, ["math_reasoning", "mt_bench"])
    prompts = {name: sample(tokenizer, all_, len(all_) // every) for name, all_ in groups.items()}
    args = ["--model-path", model_path, "--dtype", "float32", "--speculative-algorithm", "LILICORR"]
    args += ["--max-total-tokens", "8192", "--disable-decode-cuda-graph"]
    if draft_model_path:
        args += ["--speculative-draft-model-path", draft_model_path]

    first_outputs: dict[str, list] = {}
    for shape in [only] if only else SHAPES:
        flags, lookup = SHAPES[shape]
        os.environ["SGLANG_LILICORR_LOOKUP"] = lookup
        with running_server(args + flags) as url, ThreadPoolExecutor(CONCURRENCY) as pool:
            for group, texts in prompts.items():
                answers = list(pool.map(lambda ids: answer(url, ids, max_new_tokens), texts))
                outputs = [one["output_ids"] for one in answers]
                # The first token of an answer comes from the prefill.
                tokens = sum(len(ids) - 1 for ids in outputs)
                verifies = sum(one["meta_info"].get("spec_verify_ct", 0) for one in answers)
                pairs = zip(outputs, first_outputs.setdefault(group, outputs), strict=True)
                print(
                    f"{shape:6} {group:14} {len(texts)} prompts, {tokens} tokens, {verifies} "
                    f"verifies: {tokens / verifies:.3f} tokens per verify; "
                    f"{sum(a != b for a, b in pairs)} answers differ from the first shape's",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
