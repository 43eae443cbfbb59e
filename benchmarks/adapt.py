"""What one running server gains from `lilicorr adapt` on each kind of traffic, and what it loses.

It skips the kinds that OUTPUT/results.json has already.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import typer
from matplotlib.figure import Figure

from benchmarks import traffic
from harness.servers.server import ADMIN, ADMIN_KEY, Server, rounds, tokens
from sglang_lilicorr.bench.prompts import read_groups, sample
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.data import chat
from sglang_lilicorr.local_server import launched_server

FLAGS = f"--model-path {DEMO_TARGET} --speculative-algorithm LILICORR --max-total-tokens 8192"
FLAGS += " --speculative-num-draft-tokens 8 --max-running-requests 32 --cuda-graph-bs-decode 1"
FLAGS += f" --admin-api-key {ADMIN_KEY}" if ADMIN else ""
CATEGORIES = ["math_reasoning", "mt_bench", "qa"]


def ask(server, prompts, count, record=False):
    with ThreadPoolExecutor(32) as pool:
        options = {"custom_params": {"record": record}}
        return list(pool.map(lambda prompt: server.generate(prompt, count, **options), prompts))


def accepted(answers):
    return round(sum(len(one) - 1 for one in tokens(answers)) / sum(rounds(answers)), 3)


def adapt(server, output, *flags):
    """Its seconds, its longest silence, and its peak memory in GiB."""
    command = [sys.executable, "-m", "sglang_lilicorr.cli", "adapt", "--server", server.url]
    command += ["--admin-api-key", ADMIN_KEY] if ADMIN else []
    times = [time.monotonic()]
    process = subprocess.Popen([*command, "--output", output, *flags], stdout=subprocess.PIPE)
    peak = 0
    for line in process.stdout:  # The system's own count would begin at this process's peak.
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1])
        times.append(time.monotonic())
        print(line.decode(), end="", flush=True)
    assert process.wait() == 0
    silence = max(b - a for a, b in pairwise(times))
    return {"seconds": times[-1] - times[0], "silence": silence, "gib": peak / 2**20}


def plot(results, path):
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of training", ylabel="tokens per verify")
    for kind, result in results.items():
        axes.plot(*zip(*result["curve"], strict=True), marker="o", label=kind)
    axes.set_title("Held-out requests, greedy chain")
    axes.legend()
    figure.savefig(path, dpi=100)


def main(spec_bench: str, output: Path, minutes: float = 8, max_new_tokens: int = 96):
    tokenizer, file = chat.load_tokenizer(DEMO_TARGET, False), output / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    groups = read_groups(spec_bench, None, CATEGORIES).values()
    others = [ids for group in groups for ids in sample(tokenizer, group, 8)]
    env = {"SGLANG_LILICORR_LOOKUP": "0", "SGLANG_LILICORR_RECORD": str(output / "recording")}

    def encoded(*which):
        texts = traffic.prompts(*which)
        return [chat.encode(tokenizer, [{"role": "user", "content": text}]) for text in texts]

    with launched_server(FLAGS.split(), os.environ | env) as launched:
        launched.wait()
        server = Server(launched.url)
        others_before = ask(server, others, 64)
        for kind in (kind for kind in traffic.KINDS if kind not in results):
            shutil.rmtree(output / kind, ignore_errors=True)
            for path in output.glob("recording/requests/*"):
                path.unlink()
            server.flush()
            ask(server, encoded(kind, 160, True), max_new_tokens, record=True)
            before = ask(server, unseen := encoded(kind, 16, False), max_new_tokens)
            cost = adapt(server, output / kind, "--minutes", str(minutes))
            after, others_after = ask(server, unseen, max_new_tokens), ask(server, others, 64)
            ledger = json.loads((output / kind / "lilicorr-adapt.json").read_text())
            results[kind] = cost | {
                "unseen": [accepted(before), accepted(after)],
                "spec_bench": [accepted(others_before), accepted(others_after)],
                "same_output": tokens(before + others_before) == tokens(after + others_after),
                "megabytes": sum(x.stat().st_size for x in output.glob("recording/*/*")) / 1e6,
                "curve": ledger["rounds"][-1]["acceptance"],
            }
            print(kind, results[kind], flush=True)
            file.write_text(json.dumps(results, indent=2))
            adapt(server, output / kind, "--rollback")
    plot(results, output / "adapt.png")


if __name__ == "__main__":
    typer.run(main)
