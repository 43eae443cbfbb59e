"""The entry points: inert unless needed, and clear under another SGLang."""

import os
import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest
import torch

from harness import tiny
from sglang_lilicorr import plugin
from sglang_lilicorr.host import compat
from sglang_lilicorr.host.adapters.cpu import activation


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert plugin.activate_cpu_platform() == activation.PLATFORM


@pytest.mark.parametrize("device", [torch.cuda, torch.xpu, torch.mps])
def test_the_cpu_platform_yields_to_a_device(device, no_device, monkeypatch):
    monkeypatch.setattr(device, "is_available", lambda: True)
    assert plugin.activate_cpu_platform() is None


def test_it_yields_to_sglangs_cpu_engine(no_device, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert plugin.activate_cpu_platform() is None


def test_it_yields_to_another_platform_plugin(no_device, monkeypatch):
    group = "sglang.srt.platforms"
    installed = [*activation.entry_points(group=group), EntryPoint("tpu", "tpu:activate", group)]
    monkeypatch.setattr(activation, "entry_points", lambda group: installed)
    assert plugin.activate_cpu_platform() is None


def run_beside(tmp_path, distribution, files, *args):
    """Python, with one more distribution's metadata ahead of the installed ones."""
    name, version = distribution.split("-")
    info = tmp_path / f"{distribution}.dist-info"
    info.mkdir(exist_ok=True)
    for file, text in {"METADATA": f"Name: {name}\nVersion: {version}\n", **files}.items():
        (info / file).write_text(text)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_unselected_we_patch_nothing_where_the_platform_is_not_ours(tmp_path):
    (tmp_path / "other.py").write_text("def activate(): return None")
    script = """
import sys, torch
from sglang.srt.plugins import load_plugins
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
load_plugins()
assert SpeculativeAlgorithm.from_string("LILICORR").is_dflash()
assert "record_stream" not in vars(torch.Tensor)
assert "sglang_lilicorr.host.patching" not in sys.modules
"""
    entry = {"entry_points.txt": "[sglang.srt.platforms]\nother = other:activate\n"}
    result = run_beside(tmp_path, "other-1.0", entry, "-c", script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flag", ["--speculative-algorithm=lilicorr", "--dllm-algorithm=credit"])
def test_under_another_sglang_our_flags_stop_the_plugin_with_the_fix(flag, monkeypatch):
    monkeypatch.setattr(compat, "version", lambda _package: "1.0.1")
    monkeypatch.setattr(sys, "argv", ["sglang", flag])
    with pytest.raises(SystemExit, match=r"but 1\.0\.1 is installed. Run: pip install sglang=="):
        plugin.register()
    assert plugin.activate_cpu_platform() is None


@pytest.mark.slow
def test_under_another_sglang_the_launcher_and_an_engines_arguments_are_refused(tmp_path):
    """Through SGLang's own entry points, which swallow most of what a plugin raises."""
    script = f"""
import runpy, sys
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
if len(sys.argv) > 1:
    runpy.run_module("sglang.launch_server", run_name="__main__")
load_plugins()
assert "sglang_lilicorr.host.patching" not in sys.modules
ServerArgs("{tmp_path}/model", device="cpu", speculative_algorithm="LILICORR").resolve_once()
"""
    tiny.save_target("llama", tmp_path / "model")
    message = f"LILICORR needs SGLang {compat.SUPPORTED_SGLANG}, but 1.0.1 is installed"
    for flags in ([], ["--model-path", "unused", "--speculative-algorithm", "LILICORR"]):
        result = run_beside(tmp_path, "sglang-1.0.1", {}, "-c", script, *flags)
        assert result.returncode == 1
        assert message in result.stderr.splitlines()[-1], result.stderr
