"""Files that never arrived: one message names the cause and the fix."""

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from harness.models import tiny
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app
from sglang_lilicorr.errors import LiLiCorrError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "mask_embedding.pt", "a.gguf"]
)
def test_a_git_lfs_pointer(name, tmp_path):
    folder = tiny.save_drafter(tmp_path, tiny.drafter_config())
    (folder / name).write_text(POINTER)
    with pytest.raises(LiLiCorrError, match=f"{name} is a git-lfs pointer.*`git lfs pull`"):
        load_drafter(folder / name if name.endswith(".gguf") else folder)


@pytest.mark.parametrize("args", [[], ["--dllm", "--model-path", DEMO_TARGET]])
def test_a_demo_whose_model_cannot_be_downloaded(args, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    error = CliRunner().invoke(app, ["demo", *args]).exception
    assert isinstance(error, LiLiCorrError)
    assert str(error).startswith(DEMO_TARGET)
    assert "offline mode" in str(error)
    assert "\n" not in str(error)
