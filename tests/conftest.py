from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


def _shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


@pytest.fixture(scope="session")
def starter():
    """A trained drafter for SmolLM2. A random one would hide every wiring fault."""
    return _shared("drafters/smollm2-135m-starter")


@pytest.fixture(scope="session")
def real_configs():
    return _shared("data/configs")


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    from sglang_lilicorr.bundled import DEMO_TARGET

    patterns = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(DEMO_TARGET, allow_patterns=patterns, ignore_patterns=["*/*"])
