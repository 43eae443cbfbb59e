"""`lilicorr convert`."""

from dataclasses import replace

import gguf
import pytest
import torch
from typer.testing import CliRunner

from harness.models import layouts, tiny
from sglang_lilicorr.checkpoint.gguf_write import export_gguf
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.cli import app
from sglang_lilicorr.errors import LiLiCorrError


def convert(source, output, *more):
    args = ["convert", "--draft-model-path", source, "--output", output, *more]
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).output


def test_back_to_the_public_form(trained_drafter, tmp_path):
    files = layouts.speculators(*layouts.model_optimizer(*layouts.read(trained_drafter)))
    convert(layouts.write(tmp_path / "in", *files), tmp_path / "out")
    (raw, tensors), (public, stored) = layouts.read(tmp_path / "out"), layouts.read(trained_drafter)
    assert raw["dflash_config"] == public["dflash_config"]
    torch.testing.assert_close(tensors, stored, atol=0, rtol=0)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_kind_keeps_its_settings_and_values(kind, tmp_path):
    source = tiny.save_drafter(tmp_path / "in", tiny.KINDS[kind])
    text = convert(source, tmp_path / "out")
    assert load_drafter(tmp_path / "out")[0] == tiny.KINDS[kind]
    torch.testing.assert_close(load_drafter(tmp_path / "out")[1], load_drafter(source)[1])
    assert ("stock SGLang ignores" in text) == (kind in ("DFlash", "reduced DSpark"))


@pytest.mark.slow
def test_to_gguf_with_the_targets_tokens(trained_drafter, smollm, drafts, tmp_path):
    files = layouts.interleaved(*layouts.scaled_values(*layouts.read(trained_drafter)))
    source, file = layouts.write(tmp_path / "in", *files), tmp_path / "drafter.gguf"
    with pytest.raises(LiLiCorrError, match="--backbone-only"):
        convert(source, file, "--model-path", smollm)
    convert(source, file, "--model-path", smollm, "--backbone-only")
    assert torch.equal(drafts(file).tokens, drafts(trained_drafter).tokens)

    plain = layouts.dflash(*layouts.read(trained_drafter))
    ours, theirs = map(gguf.GGUFReader, (file, layouts.write_gguf(tmp_path / "t.gguf", *plain)))
    assert {t.name for t in ours.tensors} == {t.name for t in theirs.tensors}
    for key in (key for key in theirs.fields if not key.startswith("GGUF.")):
        assert ours.fields[key].contents() == theirs.fields[key].contents(), key
    assert ours.fields["tokenizer.ggml.tokens"].contents(260) == "Ġthe"


@pytest.mark.parametrize("kind", ["DFlash2", "DSpark", "reduced DSpark"])
def test_gguf_keeps_the_other_kinds(kind, tmp_path):
    config = replace(tiny.KINDS[kind], rope_is_neox_style=True, attention_value_scale=1.0)
    tensors = tiny.random_tensors(config)
    export_gguf(tmp_path / "d.gguf", config, tensors, "float32", lambda *_: None)
    found, values = load_drafter(tmp_path / "d.gguf")
    assert replace(found, is_causal=None) == replace(config, is_causal=None)
    torch.testing.assert_close(values, tensors)


def test_nothing_is_overwritten(trained_drafter, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(LiLiCorrError, match="exists already"):
        convert(trained_drafter, tmp_path)
