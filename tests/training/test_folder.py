"""The output folder is never another's, and a run is never resumed wrongly."""

import errno
import json
import os
import shutil
from dataclasses import replace

import pytest

from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.hf_target.model import Target
from sglang_lilicorr.training.folder import RunFolder
from sglang_lilicorr.training.online.versions import KEPT, Versions
from sglang_lilicorr.training.run import train
from tests.training.tiny import quick_settings, save_target, tiny_target


def contents(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != "lock")
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def finished(tiny_path, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(f"w{i}" for i in range(12)))
    settings = quick_settings(tiny_path, tmp_path / "out", prompts=(str(tmp_path / "p.txt"),))
    train(settings)
    return settings


def refused(settings, message):
    before = contents(settings.output)
    with pytest.raises(LiLiCorrError, match=message):
        train(settings)
    return contents(settings.output) == before


@pytest.mark.parametrize("name", ["config.json", ".hidden"])
def test_a_foreign_folder_is_left_alone(tiny_path, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert refused(quick_settings(tiny_path, tmp_path), "was not made by `lilicorr train`")
    assert refused(quick_settings(tiny_path, tmp_path / name), "was not made by")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_other_settings_do_not_resume_but_a_larger_budget_does(finished, tmp_path):
    assert refused(replace(finished, seed=1), "began with --seed 0, not 1")
    steps = train(finished).history.steps
    assert train(replace(finished, epochs=5.0)).history.steps > steps
    (tmp_path / "p.txt").write_text("w1\nw2")
    assert refused(finished, "began with --prompts")


def test_new_weights_in_the_targets_folder_do_not_resume(tmp_path):
    target = tiny_target()
    settings = quick_settings(save_target(target, tmp_path / "target"), tmp_path / "out")
    train(settings)
    target.layers[1].self_attn.q_proj.weight += 0.01
    save_target(target, tmp_path / "target")
    assert refused(settings, "weights have changed")
    assert target.fingerprint() == Target(target.model.bfloat16(), target.tokenizer).fingerprint()


def test_prompts_and_answers_are_the_owners_alone_and_stay_out_of_a_log(finished, capsys):
    folder = RunFolder(finished.output)
    assert folder.spool in (files := contents(folder.work)) and len(files) > 3
    assert not any(path.stat().st_mode & 0o077 for path in [folder.work, *files])
    folder.work.chmod(0o755)  # As an earlier version left it.
    capsys.readouterr()
    train(finished)
    assert not folder.work.stat().st_mode & 0o077
    assert "sees it: '<s> be brief user w0 w0 w0 </s> assistant'" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["state.pt", "config.json", "training.png"])
def test_a_full_disk_leaves_no_half_written_output(name, tiny_path, tmp_path, monkeypatch):
    settings, fsync = quick_settings(tiny_path, tmp_path / "out"), os.fsync

    def fsync_until_full(descriptor):
        if any(settings.output.rglob(f"{name}*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as full, pytest.raises(LiLiCorrError, match="Free some space"):
        full.setattr(os, "fsync", fsync_until_full)
        train(settings)
    assert {path.name for path in settings.output.iterdir()} == {"lilicorr-run.json", "run"}
    shards = contents(settings.output / "run" / "shards")
    (settings.output / "run" / "shards" / ".tmpAbc123").write_text("left by a kill")
    train(settings)
    assert contents(settings.output / "run" / "shards") == shards and load_drafter(settings.output)


def test_a_drafter_that_was_rolled_back_outlives_later_rounds(finished, tmp_path):
    config, tensors = load_drafter(finished.output)
    with (versions := Versions(tmp_path / "adapted")).claimed():
        ledger = versions.ledger()
        for number in range(KEPT + 4):
            changed = tensors | {"norm.weight": tensors["norm.weight"] + number}
            ledger.kept.append(versions.write(config, changed, "bfloat16"))
            if number == 1:
                ledger.rolled_back.append(rolled_back := ledger.kept.pop())
            versions.save(ledger)
    assert len(list(versions.folder_of(rolled_back).parent.iterdir())) == KEPT + 2
    assert load_drafter(versions.folder_of(rolled_back))
    (ledger := versions.ledger()).restore_if_rolled_back(rolled_back)
    assert ledger.kept[-1] == rolled_back


def test_a_second_command_is_kept_out(finished):
    with RunFolder(finished.output).claimed():
        assert refused(finished, "Another `lilicorr train` is running")


def test_a_damaged_newer_or_tidied_run_is_not_overwritten(finished):
    folder, marker = RunFolder(finished.output), finished.output / "lilicorr-run.json"
    folder.state.write_bytes(folder.state.read_bytes()[:1000])
    assert refused(finished, "state.pt is damaged")
    shutil.rmtree(folder.work)
    assert refused(finished, "give it to --init")
    marker.write_text(json.dumps({"format": 3}))
    assert refused(finished, "gives format 3")


def test_a_mistake_before_any_work_does_not_tie_the_folder(tiny_path, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(LiLiCorrError, match="Cannot load"):
        train(quick_settings(str(tmp_path / "empty"), tmp_path / "out"))
    assert train(quick_settings(tiny_path, tmp_path / "out")).history.steps > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"minutes": 0},
        {"epochs": float("nan")},
        {"block_size": 1},
        {"self_written": 0.5},
        {"given_answers": 1},
        {"head_only": True},
    ],
    ids=str,
)
def test_a_senseless_option_is_named(tmp_path, changes):
    with pytest.raises(LiLiCorrError, match="--" + next(iter(changes)).replace("_", "-")):
        quick_settings("unused", tmp_path, **changes)
