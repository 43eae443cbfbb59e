"""Every command takes Hub ids from a mirror that serves files but does not list them."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from harness.models import tiny
from sglang_lilicorr.bench import measure
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app, demo_dllm
from sglang_lilicorr.cli.download import download
from sglang_lilicorr.data.chat import load_tokenizer
from sglang_lilicorr.errors import LiLiCorrError
from tests.training.tiny import tiny_target


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture
def target(hub, tmp_path):
    """It is `some/target`, in shards. `some/drafter` fits it."""
    folder = hub.models["some/target"] = tmp_path / "target"
    made = tiny_target(vocab_size=tiny.VOCAB, hidden_size=64)
    made.model.save_pretrained(folder, max_shard_size="200KB")
    made.tokenizer.save_pretrained(folder)
    hub.models["some/drafter"] = tiny.save_drafter(tmp_path / "drafter", tiny.drafter_config())
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_download_brings_the_shards_the_template_and_the_models_own_code(target):
    config = json.loads((target / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "modeling.Model", "AutoConfig": "other/repo--a.B"}
    (target / "config.json").write_text(json.dumps(config))
    (target / "modeling.py").write_text("from .layers import Layer\nraise SystemExit\n")
    (target / "layers.py").write_text("from .modeling import Model\n")
    assert {"model.safetensors.index.json", "chat_template.jinja"} < contents(target).keys()
    assert contents(download("some/target")) == contents(target)


def test_a_missing_shard_or_model_is_named(target):
    (shard,) = target.glob("model-00002-*")
    shard.unlink()
    with pytest.raises(LiLiCorrError, match=f"^some/target .*404.*{shard.name}"):
        download("some/target")
    with pytest.raises(LiLiCorrError, match=r"^some/absent .*404.*Check the name"):
        download("some/absent")


def test_a_tokenizer_comes_without_the_weights(target, hub):
    """`adapt` and `train --server` load it so."""
    assert load_tokenizer("some/target", trust_remote_code=False).chat_template
    assert not [name for name in hub.downloads if "safetensors" in name]


def test_convert(target, hub, tmp_path):
    vector = torch.arange(64.0)
    mask_file = hub.models["some/drafter"] / "mask_embedding.pt"
    torch.save({"mask_token_id": 3, "embedding": vector}, mask_file)
    run(f"convert --draft-model-path some/drafter --output {tmp_path}/out")
    assert torch.equal(load_drafter(tmp_path / "out")[1]["mask_embedding"], vector)


def test_check(target):
    flags = "--samples 1 --max-new-tokens 12 --json"
    result = run(f"check --model-path some/target --draft-model-path some/drafter {flags}")
    assert json.loads(result.stdout)["tokens"] > 0


def test_train(target, tmp_path):
    flags = "--tokens 200 --epochs 1 --max-new-tokens 16 --batch-size 8"
    run(f"train --model-path some/target --init some/drafter --output {tmp_path}/run {flags}")
    assert load_drafter(tmp_path / "run")[0].hidden_size == 64


class Launch(Exception):
    """Stops a command where it would start a server."""


@pytest.mark.parametrize(
    "command",
    [
        "demo --dllm",
        "bench --draft-model-path some/drafter --prompts {0}/prompts.txt --output {0}/out "
        "--samples 1 --concurrency 1",
    ],
)
def test_a_server_is_given_the_downloaded_folder(command, target, tmp_path, monkeypatch):
    """The benchmark's plain and stock servers cannot download it themselves."""

    def launch(args, *_):
        raise Launch(Path(args[args.index("--model-path") + 1]))

    monkeypatch.setattr(measure, "launched_server", launch)
    monkeypatch.setattr(demo_dllm, "running_server", launch)
    (tmp_path / "prompts.txt").write_text("w1 w2")
    with pytest.raises(Launch) as launched:
        run(f"{command.format(tmp_path)} --model-path some/target")
    assert contents(launched.value.args[0]) == contents(target)
