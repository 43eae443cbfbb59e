"""Files that never arrived: one message names the cause and the fix."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from harness import tiny
from sglang_lilicorr.bundled import DEMO_TARGET
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app
from sglang_lilicorr.cli.download import download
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


def test_a_mirror_that_lists_no_files(tmp_path, monkeypatch):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    files = {"config.json": "{}", "model.safetensors.index.json": index, "tokenizer.json": "[]"}
    files |= {"1.safetensors": "one", "2.safetensors": "two"}

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            self.send_response(200 if name in files else 404)
            headers = {"ETag": name, "X-Repo-Commit": "0" * 40}
            for header in (headers | {"Content-Length": len(files.get(name, ""))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(files.get(name, "").encode() * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        Thread(target=mirror.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        folder = download("some/model")
        assert {file.name: file.read_text() for file in folder.iterdir()} == files
        del files["2.safetensors"]
        with pytest.raises(LiLiCorrError, match="404"):
            download("other/model")
        mirror.shutdown()
