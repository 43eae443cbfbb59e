"""Spec-Bench through SGLang's GPU attention backends, beside plain decoding and the portable one.

`python -m benchmarks.backends question.jsonl`. Each has a tree of 16, graphs and overlap. Torch
stands in for the GPU's kernels, so this shows tokens, acceptance and syncs, and no speed.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from harness.servers.server import Folders, Zygote, rounds, tokens
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.data.chat import load_tokenizer

CLIENTS = 4
COMMON = (
    f"--model-path {DEMO_TARGET} --dtype float32 --max-total-tokens 4096 --context-length 1024 "
    f"--max-running-requests {CLIENTS} --cuda-graph-max-bs-decode {CLIENTS} --skip-server-warmup"
)
TREE = "--speculative-algorithm LILICORR --speculative-num-draft-tokens 16 --attention-backend"
SERVERS = {
    "plain": ("", []),
    "portable": (f"{TREE} portable", ["launches"]),
    **{name: (f"{TREE} {name}", ["gpu_kernels", "launches"]) for name in ("fa3", "flashinfer")},
}


def answer_all(zygote: Zygote, name: str, prompts: list, length: int) -> tuple[list, list]:
    """The answers, and what each decode step launched and waited for."""
    flags, probes = SERVERS[name]
    with (
        zygote.serve(COMMON, flags, probes=probes) as server,
        server.recording("launches") as steps,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        answers = list(pool.map(lambda ids: server.generate(ids, length), prompts))
    return answers, steps


def main(
    spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")],
    samples: Annotated[int, typer.Option(min=1, help="Prompts each of maths and chat.")] = 10,
    max_new_tokens: int = 96,
) -> None:
    tokenizer = load_tokenizer(DEMO_TARGET, trust_remote_code=False)
    groups = read_groups(spec_bench, None, ["math_reasoning", "mt_bench"])
    prompts = [ids for group in groups.values() for ids in sample(tokenizer, group, samples)]
    with TemporaryDirectory() as scratch, closing(Zygote(Folders(scratch))) as zygote:
        plain = tokens(answer_all(zygote, "plain", prompts, max_new_tokens)[0])
        print(f"{len(prompts)} prompts, {sum(map(len, plain))} tokens")
        for name in list(SERVERS)[1:]:
            answers, steps = answer_all(zygote, name, prompts, max_new_tokens)
            unlike = sum(a != b for a, b in zip(tokens(answers), plain, strict=True))
            drafted, verifies = sum(len(ids) - 1 for ids in tokens(answers)), sum(rounds(answers))
            replayed = sum(step["launches"].count("replay") == 2 for step in steps)
            print(
                f"{name:10} {unlike} answers unlike plain's; {verifies} verifies, "
                f"{drafted / verifies:.3f} tokens each; {replayed} of {len(steps)} steps "
                f"replayed; {sum(len(step['syncs']) for step in steps)} syncs",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
