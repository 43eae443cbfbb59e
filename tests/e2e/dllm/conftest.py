"""Servers of a small diffusion model, trained here until its confidences spread from 0 to 1."""

import random
from contextlib import ExitStack
from functools import cache

import pytest
import yaml

from harness.oracles.diffusion import Reference
from sglang_lilicorr.training.small_diffusion import tasks
from sglang_lilicorr.training.small_diffusion.train import train_small_model

REPLAYED = "--cuda-graph-bs-decode 1 2 4 8 16 --max-running-requests 6 --decode-log-interval 1"
OPTIONS = {"replayed": {"lookahead": 3}}
"""The eager server chooses its own lookahead, and the unfused one can have none."""
SERVERS = {
    "replayed": (f"low_confidence {REPLAYED} --enable-metrics", ["dllm_syncs"]),
    "eager, synchronous": ("low_confidence --disable-decode-cuda-graph --no-dllm-fdfo", []),
    "unfused": ("low_confidence --disable-decode-cuda-graph --attention-backend torch_native", []),
    "stock": ("LowConfidence --disable-decode-cuda-graph --max-running-requests 6", ["forwards"]),
}


@pytest.fixture(scope="session")
def small_model(request, tmp_path_factory):
    if folder := request.config.getoption("--diffusion-model"):
        return folder.resolve()
    folder = tmp_path_factory.mktemp("diffusion")
    train_small_model(folder, steps=300)
    return folder


@pytest.fixture(scope="session")
def reference(small_model):
    return Reference(small_model)


@pytest.fixture(scope="session")
def serve_dllm(zygote, small_model, tmp_path_factory):
    def start(flags, probes=(), model=small_model, parent=zygote, **options):
        path = tmp_path_factory.mktemp("rule") / "rule.yaml"
        path.write_text(yaml.safe_dump(options))
        common = "--dtype float32 --max-total-tokens 2048 --skip-server-warmup"
        rule = ("--dllm-algorithm-config", path, "--dllm-algorithm", flags)
        return parent.serve("--model-path", model, common, *rule, probes=probes)

    return start


@pytest.fixture(scope="package")
def dllm(serve_dllm):
    with ExitStack() as stack:
        yield cache(lambda x: stack.enter_context(serve_dllm(*SERVERS[x], **OPTIONS.get(x, {}))))


@pytest.fixture(scope="session")
def prompts():
    """Of 16 tokens, as in training."""
    return [problem.prompt_ids for problem in tasks.problems(8, random.Random(1))]


@pytest.fixture(scope="session")
def boundary_cases():
    """Every pair of a prompt's and an answer's length around a block's end, and short prompts."""
    lengths = [(prompt, answer) for prompt in range(15, 19) for answer in range(1, 6)]
    lengths += [(1, 4), (3, 2), (4, 9)]
    pairs = zip(tasks.problems(len(lengths), random.Random(2)), lengths, strict=True)
    return [((p.prompt_ids + p.answer_ids)[:prompt], answer) for p, (prompt, answer) in pairs]
