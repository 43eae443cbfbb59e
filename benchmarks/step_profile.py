"""Where the milliseconds of a decode step go on a CPU, beside one read of the weights."""

import tempfile
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from harness.probes.step_parts import PARTS
from harness.servers.server import Folders, Server, Zygote
from harness.speed.bound import Bound
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.data.chat import load_tokenizer

PROBE = "harness.probes.step_parts:install"
PROMPT_TOKENS, ANSWER_TOKENS = 60, 64


def parts_of(server: Server, prompts: list[list[int]], width: int | None) -> list[float]:
    """The mean milliseconds of each part, over the steps that have all these requests."""
    sampling = {"temperature": 0, "max_new_tokens": ANSWER_TOKENS, "ignore_eos": True}
    with server.scripted(width) if width else nullcontext(), server.recording("parts") as forwards:
        server.post("/generate", input_ids=prompts, sampling_params=sampling).raise_for_status()
    steps = [one for one in forwards if one["is_decode"] and one["requests"] == len(prompts)]
    # The first and the last also hold the wait between two runs.
    return [1000 * mean(step["seconds"].get(part, 0) for step in steps[1:-1]) for part in PARTS]


def main(spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")]) -> None:
    model = download(DEMO_TARGET)
    chats = read_groups(spec_bench, None, ["mt_bench"])["mt_bench"]
    encoded = sample(load_tokenizer(str(model), trust_remote_code=False), chats, 16)
    prompts = [prompt[-PROMPT_TOKENS:] for prompt in encoded]
    common = "--model-path", model, "--dtype float32 --max-total-tokens 16384"
    with ExitStack() as stack:
        folders = Folders(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        zygote = stack.enter_context(closing(Zygote(folders)))
        plain = stack.enter_context(zygote.serve(*common, probes=[PROBE]))
        ours = stack.enter_context(
            zygote.serve(*common, "--speculative-algorithm LILICORR", probes=["scriptable", PROBE])
        )
        ways = {"plain": (plain, None), "width 1": (ours, 1), "width 8": (ours, 8)}
        columns = {
            f"{requests}, {name}": parts_of(server, prompts[:requests], width)
            for requests in (1, 16)
            for name, (server, width) in ways.items()
        }
        bound = 1000 * Bound(model).seconds()
    print("| Requests, and the step |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    rows = dict(zip(PARTS, zip(*columns.values(), strict=True), strict=True))
    for name, cells in (rows | {"The whole step": map(sum, columns.values())}).items():
        print(f"| {name} |", " | ".join(f"{cell:.1f}" if cell else "" for cell in cells), "|")
    print(f"One read of the weights takes {bound:.1f} ms.")


if __name__ == "__main__":
    typer.run(main)
