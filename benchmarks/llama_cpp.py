"""Tokens a second of llama.cpp's server on SmolLM2, for the chat prompts of `benchmarks.speed`."""

import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import requests
import typer
from gguf import GGMLQuantizationType

from harness.retargeted import as_gguf
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.cli.bench.measure import turn_size
from sglang_lilicorr.cli.bench.prompts import read_groups, sample
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.cli.server import free_port, local_session
from sglang_lilicorr.data.chat import load_tokenizer


def speed(url: str, prompts: list[list[int]], concurrency: int, limit: int) -> float:
    def count(prompt: list[int]) -> int:
        body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "cache_prompt": False}
        return local_session().post(f"{url}/completion", json=body).json()["tokens_predicted"]

    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        return sum(pool.map(count, prompts)) / (time.perf_counter() - started)


def wait_for(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        with suppress(requests.ConnectionError):
            if local_session().get(f"{url}/health").ok:
                return
        time.sleep(0.2)
    raise SystemExit(f"{server.args} has ended.")


def main(
    spec_bench: Annotated[str, typer.Argument(help="Spec-Bench's question.jsonl.")],
    program: str = "llama-server",
    samples: int = 6,
    max_new_tokens: int = 64,
) -> None:
    tokenizer = load_tokenizer(DEMO_TARGET, trust_remote_code=False)
    chats = read_groups(spec_bench, None, ["mt_bench"])["mt_bench"]
    loads = {n: sample(tokenizer, chats, max(samples, turn_size(n))) for n in (1, 4, 16)}
    for kind in (GGMLQuantizationType.F32, GGMLQuantizationType.Q8_0):
        with tempfile.TemporaryDirectory() as folder:
            file, port = (
                as_gguf(str(download(DEMO_TARGET)), Path(folder, "m.gguf"), kind),
                free_port(),
            )
            command = [program, "-m", file, *f"--port {port} -np 16 -c 16384 -t 2".split()]
            server, url = (
                subprocess.Popen(command, stderr=subprocess.DEVNULL),
                f"http://127.0.0.1:{port}",
            )
            try:
                wait_for(server, url)
                speed(url, loads[1][:1], 1, 8)
                cells = (f"{speed(url, some, n, max_new_tokens):.1f}" for n, some in loads.items())
                print(f"| {kind.name} |", " | ".join(cells), "|", flush=True)
            finally:
                server.kill()


if __name__ == "__main__":
    typer.run(main)
