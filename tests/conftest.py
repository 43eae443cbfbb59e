"""Gives each test a tier and an xdist group, and holds the fixtures that all folders use."""

import ctypes
import gc
import os
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from hypothesis import settings

from harness.stand_ins.hub import stand_in_hub
from sglang_lilicorr.bundled import DEMO_DRAFTER, DEMO_TARGET
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.errors import LiLiCorrError

pytest_plugins = ["pytester", "tests.plugins.matrix_slices", "tests.plugins.skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TIERS = ("matrix", "slow", "quick")
"""The slowest comes first."""
SHARED = Path(__file__).parents[2] / "shared"


def _shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


def pytest_addoption(parser):
    text = "the SmolLM2 drafter that the serving tests use (default: the bundled one)"
    parser.addoption("--drafter", type=Path, default=DEMO_DRAFTER, help=text)
    text = "a model from benchmarks/dllm_train.py (default: train one briefly)"
    parser.addoption("--diffusion-model", type=Path, help=text)
    text = "a folder that keeps the tiny trained targets of tests/e2e for the next run"
    parser.addoption("--families", type=Path, help=text)


def pytest_configure(config):
    if workers := config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))


def _give_one_tier(item):
    """Keep only the slowest tier that a test is marked with, or give it the default."""
    marked = {mark.name for mark in item.iter_markers()}
    starts_a_server = any("zygote" in name for name in item.fixturenames)
    default = "slow" if starts_a_server else "quick"
    tier = next((name for name in TIERS if name in marked), default)
    item.own_markers[:] = [mark for mark in item.own_markers if mark.name not in TIERS]
    item.add_marker(tier)


def _xdist_group(item):
    """Under `-n`, the tests that share servers or models go to one process."""
    folder = item.path.parent.name
    if folder == "e2e":
        return "shared servers" if "server" in item.fixturenames else "own servers"
    if folder == "contract" and item.get_closest_marker("slow"):
        return "own interpreters"
    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        _give_one_tier(item)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_xdist_group(item)))


@pytest.fixture(scope="module", autouse=True)
def _memory_returned():
    """glibc would keep the gigabytes of earlier modules' models, which the servers need."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def trained_drafter(request):
    """Random drafts are never accepted, so an untrained drafter would hide wiring faults."""
    return request.config.getoption("--drafter").resolve()


@pytest.fixture(scope="session")
def starter():
    """A drafter for SmolLM2 that other code trained."""
    return _shared("drafters/smollm2-135m-starter")


@pytest.fixture(scope="session")
def real_configs():
    return _shared("data/configs")


@pytest.fixture(scope="session")
def smollm():
    try:
        folder = download(DEMO_TARGET)
    except LiLiCorrError as error:
        if re.search(r"\b40[34]\b", str(error)):
            pytest.skip(f"the Hub refuses SmolLM2, so the tests that serve it did NOT run: {error}")
        raise
    return str(folder)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A Hub without listings and an empty cache, for this process and those that it starts."""
    cache = tmp_path_factory.mktemp("hub-cache")
    with stand_in_hub(cache) as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        # The Hub client has read the environment already.
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        yield hub
    shutil.rmtree(cache)
