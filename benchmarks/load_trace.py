"""Where a burst's time goes on a CPU, under plain decoding and ours, and in the simulator."""

import os
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.optimize import nnls

from harness.servers.server import ADMIN_KEY, Folders, Zygote
from harness.speed.bursts import ANSWER_TOKENS, CHAT, Machine, speed_over_plain
from sglang_lilicorr.bench.load import take_turn
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.width.policy import LUCK_SPREAD

CLIENTS = (1, 4, 8, 16)


def with_seconds(trace: list[dict]) -> list[dict]:
    return [one | {"seconds": after["start"] - one["start"]} for one, after in pairwise(trace)]


def summary(forwards: list[dict]) -> str:
    kinds = defaultdict(list)
    for one in forwards:
        kinds["prefills" if one["prompt_tokens"] else f"at width {one['width']}"].append(one)
    return ", ".join(
        f"{len(some)} {kind} ({sum(one['seconds'] for one in some):.2f} s)"
        for kind, some in sorted(kinds.items())
    )


def fitted(forwards: list[dict]) -> Machine:
    """The costs with the least relative error."""
    rows = []
    for one in forwards:
        requests, width, prompt = one["requests"], one["width"], one["prompt_tokens"]
        step = [1, requests, requests * width, width > 1, requests * (width > 1), 0, 0]
        rows.append(np.array([0] * 5 + [1, prompt] if prompt else step) / (1000 * one["seconds"]))
    return Machine(*nnls(np.array(rows), np.ones(len(rows)))[0].round(2).tolist())


def main(
    spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")],
    category: str = "mt_bench",
) -> None:
    os.environ["SGLANG_ADMIN_API_KEY"] = ADMIN_KEY
    model = download(DEMO_TARGET)
    tokenizer = load_tokenizer(str(model), trust_remote_code=False)
    chats = read_groups(spec_bench, None, [category])[category]
    common = "--model-path", model, "--dtype float32 --max-total-tokens 16384"
    traces = defaultdict(list)
    with ExitStack() as stack:
        folders = Folders(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        zygote = stack.enter_context(closing(Zygote(folders)))
        servers = {
            name: stack.enter_context(
                zygote.serve(*common, flags, probes=["harness.probes.forwards:install"])
            )
            for name, flags in (("plain", ""), ("ours", "--speculative-algorithm LILICORR"))
        }
        for clients in CLIENTS:
            prompts = sample(tokenizer, chats, 2 * clients)
            for name, server in servers.items():
                with server.recording("forwards") as trace:
                    turn = take_turn(
                        server.url, prompts, [ANSWER_TOKENS] * len(prompts), clients, 0
                    )
                traces[name] += (forwards := with_seconds(trace))
                print(f"{clients} at a time, {name}: {turn.seconds:.2f} s; {summary(forwards)}")
    print(machine := fitted(traces["ours"]))
    for name, spread in (("with", LUCK_SPREAD), ("without", 0.0)):
        ratios = (f"{speed_over_plain(machine, CHAT, clients, spread):.2f}" for clients in CLIENTS)
        print(f"Simulated speed over plain, {name} the drain in the policy:", *ratios)


if __name__ == "__main__":
    typer.run(main)
