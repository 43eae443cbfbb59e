"""A drafter is written whole or not at all, whenever its writer is killed."""

import errno
import itertools
import os
import signal
from pathlib import Path

import pytest
import torch

from harness.models import tiny
from sglang_lilicorr.checkpoint import export
from sglang_lilicorr.checkpoint.gguf_write import export_gguf
from sglang_lilicorr.checkpoint.load import load_drafter
from sglang_lilicorr.checkpoint.scratch import scratch_for
from sglang_lilicorr.cli.convert import convert
from sglang_lilicorr.errors import LiLiCorrError

MASKED = tiny.KINDS["DFlash"]


def is_killed(write, moves):
    """Runs `write` in a child, which gets SIGKILL once it has moved so many files into place."""
    if (child := os.fork()) == 0:
        replace, counter = Path.replace, itertools.count()

        def counted(*paths):
            if next(counter) == moves:
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(*paths)

        try:
            torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork.
            Path.replace = counted
            write()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(("exists", "moves"), [(False, 0), (True, 0), (True, 1), (True, 2)])
def test_a_killed_convert_is_run_again(exists, moves, tmp_path):
    source, output = tiny.save_drafter(tmp_path / "in", MASKED), tmp_path / "outputs" / "d"
    if exists:
        output.mkdir(parents=True)
    assert is_killed(lambda: convert(str(source), output), moves)
    assert output.exists() == exists and not (output / "config.json").exists()
    convert(str(source), output)
    torch.testing.assert_close(load_drafter(output)[1], load_drafter(source)[1])
    assert listing(output.parent) == ["d", *(f"d/{name}" for name in listing(source))]


def test_a_killed_gguf_export_is_run_again(tmp_path):
    config, file = tiny.KINDS["DSpark"], tmp_path / "d.gguf"

    def write():
        export.check_unused(file)
        export_gguf(file, config, tiny.random_tensors(config), "float32", lambda *_: None)

    assert is_killed(write, 0) and not file.exists()
    write()
    assert load_drafter(file)[0].kind == "DSpark" and listing(tmp_path) == ["d.gguf"]


def test_new_weights_never_get_the_old_config_or_mask(tmp_path):
    config = tiny.drafter_config(head=None, rope_theta=5.0)
    tiny.save_drafter(tmp_path, MASKED)

    def write():
        export.export_drafter(tmp_path, config, tiny.random_tensors(config))

    assert is_killed(write, 1) and not (tmp_path / "config.json").exists()
    write()
    assert load_drafter(tmp_path)[0] == config


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(export, "save_file", fail)
    with pytest.raises(LiLiCorrError, match=r"not written.*No space left"):
        export.export_drafter(tmp_path / "d", MASKED, tiny.random_tensors(MASKED))
    assert listing(tmp_path) == []


def test_a_second_writer_leaves_the_first_alone(tmp_path):
    with scratch_for(tmp_path / "d") as scratch:
        (scratch / "first").touch()
        with pytest.raises(LiLiCorrError, match="Another command is writing"):
            export.export_drafter(tmp_path / "d", MASKED, tiny.random_tensors(MASKED))
        assert listing(scratch) == ["first"]
