"""Servers of the tiny chat model. Ours take a random width at each step, pauses included."""

from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from harness import agent_model
from harness.soak import agents

CRAMPED = "--max-total-tokens 1536 --chunked-prefill-size 32"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return agent_model.build(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def tokenizer(models):
    return AutoTokenizer.from_pretrained(models[0])


@pytest.fixture(scope="session")
def adding(tokenizer):
    """A prompt whose answer has a thought, text and two calls."""
    return agent_model.prompt(tokenizer, "Add twice 3")


@pytest.fixture(scope="package")
def ours(zygote, models):
    metrics = "--enable-metrics --decode-log-interval 1"
    with agents.serve_ours(zygote, models, f"{CRAMPED} {metrics}") as server:
        yield server


@pytest.fixture(scope="package")
def plain(zygote, models):
    with agents.serve_plain(zygote, models) as server:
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
