from pathlib import Path

import sglang_lilicorr
from sglang_lilicorr.bundled import DEMO_TARGET, bundled_drafter


def test_the_package_ships_one_small_drafter_with_its_card():
    (weights,) = Path(sglang_lilicorr.__file__).parent.rglob("*.safetensors")
    assert weights == bundled_drafter(DEMO_TARGET) / "model.safetensors"
    assert weights.stat().st_size <= 16_000_000
    assert "lilicorr train" in weights.with_name("README.md").read_text()


def test_other_targets_have_none():
    assert bundled_drafter(DEMO_TARGET.removesuffix("-Instruct")) is None
