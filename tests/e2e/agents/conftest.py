"""Servers of the tiny chat model. Ours take a random width at each step, pauses included."""

from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from harness.models import agent
from harness.soak import agents

CRAMPED = "--max-total-tokens 1536 --chunked-prefill-size 32"


@pytest.fixture(scope="session")
def models(tmp_path_factory, pytestconfig):
    root = pytestconfig.getoption("--families") or tmp_path_factory.mktemp("models")
    return agent.build(root / "agent")


@pytest.fixture(scope="session")
def launch(zygote, models):
    """A server with few graphs, whose steps `scripted` can choose and `recording` can see."""

    def start(flags, *probes, algorithm="LILICORR", drafter=models[1], **env):
        paths = "--model-path", models[0], "--speculative-draft-model-path", drafter
        common = f"--speculative-algorithm {algorithm} --dtype float32 --skip-server-warmup"
        common += " --cuda-graph-bs-decode 2 --max-running-requests 4 --max-total-tokens 1024"
        probes = ["steps", "scripted_widths", "unlearning", *probes]
        return zygote.serve(*paths, common, flags, probes=probes, env=env)

    return start


@pytest.fixture(scope="session")
def tokenizer(models):
    return AutoTokenizer.from_pretrained(models[0])


@pytest.fixture(scope="session")
def adding(tokenizer):
    """A prompt whose answer has a thought, text and two calls."""
    return agent.prompt(tokenizer, "Add twice 3")


@pytest.fixture(scope="package")
def ours(zygote, models):
    metrics = "--enable-metrics --decode-log-interval 1"
    with agents.serve_ours(
        zygote, models, f"{CRAMPED} {metrics} --enable-return-hidden-states"
    ) as server:
        yield server


@pytest.fixture(scope="package")
def plain(zygote, models):
    with agents.serve_plain(zygote, models, "--enable-return-hidden-states") as server:
        yield server


@pytest.fixture(scope="package")
def strict(zygote, models):
    with agents.serve_ours(zygote, models, "--enable-strict-thinking --page-size 16") as server:
        yield server


@pytest.fixture
def widths(ours):
    """Inside `with widths("1,16")`, the steps take only those."""

    @contextmanager
    def only(names):
        (ours.folder / "widths").write_text(names)
        try:
            yield
        finally:
            ours.flush()
            (ours.folder / "widths").unlink()

    return only
